"""FP4 activations, against their definition worked out one value at a time."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nvfp4_linear.quantize import quantize
from nvfp4_linear.quantize.tokens import quantize_tokens
from tests.nvfp4_linear.support import CODE_VALUES, scale_value

SCALES = [scale_value(byte) for byte in range(127)]


def nearest(value: float, grid: list[float]) -> int:
    """The place in `grid`. Ties go to the even one."""
    return min(range(len(grid)), key=lambda at: (abs(grid[at] - value), at % 2))


def round_by_hand(token: np.ndarray, largest_code: int = 6, top: int = 448) -> list[float]:
    token_scale = np.float32(float(np.abs(token).max()) / (6 * top))
    rounded = []
    for block in np.split(token / token_scale, range(16, len(token), 16)):
        byte = max(1, nearest(float(np.abs(block).max() / np.float32(largest_code)), SCALES))
        scale = np.float32(SCALES[byte])
        codes = [
            CODE_VALUES[nearest(float(abs(value / scale)), CODE_VALUES[:8])] for value in block
        ]
        rounded += (np.copysign(np.float32(codes), block) * scale * token_scale).tolist()
    return rounded


@given(columns=st.integers(1, 150), size=st.integers(-60, 60), seed=st.integers(0, 99))
def test_tokens_follow_the_definition(columns, size, seed):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(2, columns, generator=generator) ** 5 * 2.0**size
    assert quantize_tokens(x).dequantize().tolist() == [round_by_hand(row) for row in x.numpy()]


@given(power=st.integers(1, 5), size=st.integers(-60, 60), seed=st.integers(0, 99))
def test_the_search_takes_the_better_of_four_and_six(power, size, seed):
    x = torch.randn(1, 128, generator=torch.Generator().manual_seed(seed)) ** power * 2.0**size
    both = torch.tensor([round_by_hand(x[0].numpy(), code, 256) for code in (6, 4)]).view(2, -1, 16)
    errors = (both.double() - x.view(-1, 16)).square().sum(dim=2)
    found = quantize_tokens(x, search=True).dequantize().view(-1, 16)
    is_found = (both == found).all(dim=2)
    assert (is_found & (errors <= errors.amin(dim=0) * (1 + 1e-5))).any(dim=0).all()


def test_each_token_is_rounded_as_it_is_alone():
    x = torch.randn(4, 72) * torch.tensor([[1e-4], [1.0], [1e4], [0.0]])
    expected = torch.cat([quantize(token, "rtn").dequantize() for token in x.split(1)])
    assert quantize_tokens(x).dequantize().equal(expected)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_a_value_that_is_not_finite_spoils_its_token_and_no_other(poison):
    x = torch.randn(2, 72)
    clean = quantize_tokens(x).dequantize()
    x[0, 3] = poison
    found = quantize_tokens(x)
    assert not found.codes[0].any()
    assert found.dequantize()[0].isnan().all()
    assert found.dequantize()[1].equal(clean[1])
