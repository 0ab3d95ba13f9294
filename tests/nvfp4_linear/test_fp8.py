"""The FP8 scheme, against its definition worked out one value at a time."""

from bisect import bisect_left
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nvfp4_linear.fp8 import block_lifts, round_tokens, round_weight
from nvfp4_linear.weight import NVFP4Weight
from tests.nvfp4_linear.support import CODE_VALUES, every_scale_with_every_code, scale_value

E4M3 = [Fraction(scale_value(byte)) for byte in range(127)]


def nearest_e4m3(value: Fraction) -> float:
    """Ties go to the even byte."""
    above = min(bisect_left(E4M3, abs(value)), 126)
    byte = min({max(above - 1, 0), above}, key=lambda b: (abs(E4M3[b] - abs(value)), b % 2))
    return float(E4M3[byte] if value >= 0 else -E4M3[byte])


def lift_by_hand(largest_byte: int) -> int:
    lift = 1
    while 2 * lift * E4M3[max(largest_byte, 1)] <= 448:
        lift *= 2
    return lift


@given(columns=st.integers(1, 300), size=st.integers(-60, 60), seed=st.integers(0, 99))
def test_tokens_follow_the_definition(columns, size, seed):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(1, columns, generator=generator) ** 5 * 2.0**size
    values, scales = round_tokens(x)
    for block, numbers in enumerate(x[0].split(128)):
        largest, limit = np.abs(numbers.numpy()).max(), np.float32(448)
        expected = [nearest_e4m3(Fraction(float(n * (limit / largest)))) for n in numbers.numpy()]
        assert values[0, block].float().tolist() == expected + [0] * (128 - len(expected))
        assert scales[0, block].item() == largest / limit


@pytest.mark.parametrize("size", [1e-4, 1.0, 1e4])
def test_tokens_keep_four_bits_beside_an_outlier_in_another_block(size):
    x = (torch.rand(6, 200) + 1) * size
    x[:, :128] *= 1e6
    assert 2**-6 < (round_tokens(x).dequantize(200) / x - 1).abs().max() <= 2**-4
    assert not round_tokens(x * 0).dequantize(200).any()


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_a_value_that_is_not_finite_spoils_its_block_and_no_other(poison):
    x = torch.randn(2, 256)
    clean = round_tokens(x).dequantize(256)
    x[0, 3] = poison
    found = round_tokens(x).dequantize(256)
    assert found[0, :128].isnan().all()
    assert found.flatten()[128:].equal(clean.flatten()[128:])


def test_each_largest_scale_has_its_lift():
    lifts = block_lifts(torch.arange(127, dtype=torch.uint8).repeat_interleave(8)[None])
    assert lifts[0].tolist() == [lift_by_hand(byte) for byte in range(127)]


@pytest.mark.parametrize("largest", [0, 1, 7, 8, 0x37, 0x3E, 0x3F, 0x7E])
def test_every_scale_with_every_code_is_rounded_once(largest):
    weight = NVFP4Weight.from_stored(*every_scale_with_every_code()).rows(slice(largest + 1))
    values, scales = round_weight(weight)
    lift = lift_by_hand(largest)
    expected = [
        [nearest_e4m3(Fraction(code) * E4M3[byte] * lift / 6) for code in CODE_VALUES]
        for byte in range(largest + 1)
    ]
    assert values[:, 0, :16].float().tolist() == expected
    assert scales.unique().tolist() == [6 / lift]


def test_a_block_of_weights_is_128_by_128():
    weight = NVFP4Weight.zeros(200, 192)
    weight.scales.fill_(0x38)  # 1
    weight.scales[127, 8], weight.scales[128, 7] = 0x40, 0x48  # 2 and 4
    expected = [[6 / 256, 6 / 128]] * 128 + [[6 / 64, 6 / 256]] * 72
    assert round_weight(weight).scales.tolist() == expected


def test_the_codes_6_3_and_one_and_a_half_convert_exactly():
    weight = NVFP4Weight.from_stored(*every_scale_with_every_code()).rows(slice(0x18, None))
    columns = [at for at, code in enumerate(CODE_VALUES) if abs(code) in (1.5, 3, 6)]
    assert round_weight(weight).dequantize(64)[:, columns].equal(weight.dequantize()[:, columns])
