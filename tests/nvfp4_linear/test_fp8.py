"""The FP8 scheme, against its definition worked out one value at a time."""

from bisect import bisect_left
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nvfp4_linear.fp8 import denormalize_rows, normalize_rows, round_tokens, round_weight
from nvfp4_linear.weight import NVFP4Weight
from tests.nvfp4_linear.support import CODE_VALUES, every_scale_with_every_code, scale_value

E4M3 = [Fraction(scale_value(byte)) for byte in range(127)]


def nearest_e4m3(value: Fraction) -> float:
    """Ties go to the even byte."""
    above = min(bisect_left(E4M3, abs(value)), 126)
    byte = min({max(above - 1, 0), above}, key=lambda b: (abs(E4M3[b] - abs(value)), b % 2))
    return float(E4M3[byte] if value >= 0 else -E4M3[byte])


def exponent_by_hand(largest_byte: int) -> int:
    return max(n for n in range(20) if 2**n * E4M3[max(largest_byte, 1)] <= 448)


@given(columns=st.integers(1, 300), size=st.integers(-60, 60), seed=st.integers(0, 99))
def test_tokens_follow_the_definition(columns, size, seed):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(2, columns, generator=generator) ** 5 * 2.0**size
    for numbers, values, scale in zip(x.numpy(), *round_tokens(x), strict=True):
        largest, limit = np.abs(numbers).max(), np.float32(448)
        expected = [nearest_e4m3(Fraction(float(n * (limit / largest)))) for n in numbers]
        assert values.float().tolist() == expected
        assert scale.item() == largest / limit


@pytest.mark.parametrize("size", [1e-4, 1.0, 1e4])
def test_tokens_keep_four_bits_beside_an_outlier_and_beside_other_tokens(size):
    x = (torch.rand(6, 200) + 1) * size
    x[:, 0] *= 1e4
    x[0] *= 1e8
    assert 2**-6 < (round_tokens(x).dequantize() / x - 1).abs().max() <= 2**-4
    assert not round_tokens(x * 0).dequantize().any()


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_a_value_that_is_not_finite_spoils_its_token_and_no_other(poison):
    x = torch.randn(2, 256)
    clean = round_tokens(x).dequantize()
    x[0, 3] = poison
    found = round_tokens(x).dequantize()
    assert found[0].isnan().all() and found[1].equal(clean[1])


def scales_up_to_each_largest():
    """Row r has every scale byte up to r, and every code in each block."""
    scales = torch.minimum(torch.arange(128), torch.arange(127)[:, None]).byte()
    codes = every_scale_with_every_code()[0][:1, :8].repeat(127, 128)
    return NVFP4Weight(codes, scales, torch.ones(()), 128 * 16)


def test_normalizing_rows_is_exact_and_can_be_undone():
    weight = scales_up_to_each_largest()
    normalized, exponents = normalize_rows(weight)
    assert exponents.tolist() == [exponent_by_hand(byte) for byte in range(127)]
    assert normalized.dequantize().equal(weight.dequantize() * 2.0 ** exponents[:, None])
    assert denormalize_rows(normalized, exponents).scales.equal(weight.scales)


@pytest.mark.parametrize("largest", [0, 1, 7, 8, 0x37, 0x3E, 0x3F, 0x7E])
def test_every_scale_with_every_code_is_rounded_once(largest):
    values, scales = round_weight(scales_up_to_each_largest())
    power = 2 ** exponent_by_hand(largest)
    expected = [
        [nearest_e4m3(Fraction(code) * E4M3[byte] * power / 6) for code in CODE_VALUES]
        for byte in range(largest + 1)
    ]
    assert values[largest].float().view(-1, 16)[: largest + 1].tolist() == expected
    assert scales[largest] == 6 / power


def test_the_codes_6_3_and_one_and_a_half_convert_exactly():
    weight = NVFP4Weight.from_stored(*every_scale_with_every_code())
    columns = [at for at, code in enumerate(CODE_VALUES) if abs(code) in (1.5, 3, 6)]
    assert round_weight(weight).dequantize()[:, columns].equal(weight.dequantize()[:, columns])


def test_a_row_with_huge_weights_costs_the_others_nothing():
    weight = scales_up_to_each_largest()
    alone = round_weight(weight.rows(slice(20))).dequantize()
    assert round_weight(weight).dequantize()[:20].equal(alone)
