"""The generated source of every tiling, in the simulator."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nvfp4_linear.backends.mi300.tiling import TILINGS, tilings_of
from nvfp4_linear.backends.reference import rounded_weight
from nvfp4_linear.weight import NVFP4Weight
from tests.nvfp4_linear.backends.mi300.cases import (
    DTYPES,
    assert_is_product,
    kernels,
    multiply,
    random_weight,
)
from tests.nvfp4_linear.support import decode_by_hand, every_scale_with_every_code, same_bits

pytestmark = pytest.mark.usefixtures("simulator")
every_tiling = pytest.mark.parametrize("tiling", tilings_of("auto"), ids=str)
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@every_tiling
@settings(max_examples=12)
@given(
    shape=st.tuples(st.integers(1, 140), st.integers(1, 270), st.integers(1, 700)),
    dtype=st.sampled_from(DTYPES),
    has_bias=st.booleans(),
    scale_per_row=st.booleans(),
)
def test_any_shape(tiling, shape, dtype, has_bias, scale_per_row):
    torch.manual_seed(sum(shape))
    tokens, rows, columns = shape
    x = (torch.randn(tokens, columns) * 10 ** (-4 * torch.rand(tokens, 1))).to(dtype)
    weight = random_weight(rows, columns, scale_per_row)
    bias = torch.randn(rows).to(dtype) if has_bias else None
    assert_is_product(multiply(tiling, x, weight, bias), x, weight, bias, tiling.precision)


@every_tiling
@pytest.mark.parametrize("shape", [(1, 1, 5), (3, 160, 72), (17, 272, 576), (2, 20, 2880)], ids=str)
def test_awkward_shapes(tiling, shape):
    tokens, rows, columns = shape
    x, weight = torch.randn(tokens, columns).bfloat16(), random_weight(rows, columns)
    assert_is_product(multiply(tiling, x, weight), x, weight, None, tiling.precision)


@every_dtype
@pytest.mark.parametrize("tiling", TILINGS["a16"], ids=str)
def test_16_bits_decode_every_scale_with_every_code_exactly(tiling, dtype):
    stored = every_scale_with_every_code()
    y = multiply(tiling, torch.eye(64, dtype=dtype), NVFP4Weight.from_stored(*stored))
    assert y.T.float().equal(decode_by_hand(*stored))


@pytest.mark.parametrize("tiling", TILINGS["fp8"], ids=str)
def test_fp8_rounds_every_scale_with_every_code_under_every_exponent(tiling):
    """Code 8 is -0, and small negative weights round to it: either would be NaN on this chip."""
    whole = NVFP4Weight.from_stored(*every_scale_with_every_code())
    for largest in (0, 1, 2, 4, *range(6, 127, 8)):
        weight = whole.rows(slice(largest + 1))
        weight = replace(weight, scales=weight.scales.index_fill(1, torch.tensor(3), largest))
        y = multiply(tiling, torch.eye(16, 64, dtype=torch.float16) * 7, weight)
        assert y.T.double().equal(rounded_weight(weight, "fp8")[:, :16].double() * 7)


@every_tiling
@every_dtype
def test_a_token_is_not_spoiled_by_its_neighbours(tiling, dtype):
    x, weight = torch.randn(6, 200).to(dtype), random_weight(20, 200)
    x[2], x[4] = 0, -0.0
    clean = multiply(tiling, x, weight)
    x[1, 0], x[3, 199], x[5] = torch.nan, torch.inf, torch.nan
    y = multiply(tiling, x, weight)
    assert same_bits(y[::2], clean[::2])
    assert not y[2::2].any()
    assert not y[1::2].isfinite().any()


@every_tiling
def test_float16_sums_are_scaled_before_they_are_rounded(tiling):
    weight = NVFP4Weight.zeros(4, 256)
    weight.codes.fill_(0x77), weight.scales.fill_(0x7E), weight.global_scale.fill_(2.0**-30)
    y = multiply(tiling, torch.full((1, 256), 57344.0, dtype=torch.float16), weight)
    assert y.unique().tolist() == [256 * 57344 * 6 * 448 * 2.0**-30]


def test_an_output_of_over_8_gigabytes_is_addressed_in_64_bits(simulator):
    """Only the last tile is computed, so the rest of the output takes no memory."""
    tiling, rows = TILINGS["a16"][-1], 1 << 17
    x, weight = torch.randn((1 << 15) + 3, 8).bfloat16(), random_weight(rows, 8)
    kernels(x.dtype)
    simulator.only_last.value = True
    corner = multiply(tiling, x, weight)[-3:, -tiling.block_n :].clone()
    assert_is_product(corner, x[-3:], weight.rows(slice(-tiling.block_n, None)), None, "a16")
