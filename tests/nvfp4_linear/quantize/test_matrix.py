import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nvfp4_linear import NVFP4Error
from nvfp4_linear.quantize import METHODS, absmax, global_scale_for, quantize, squared_error
from nvfp4_linear.weight import NVFP4Weight
from tests.nvfp4_linear.support import DTYPES, same_bits

each_method = pytest.mark.parametrize("method", METHODS)


def relative_error(matrix, weight):
    return float((matrix.double() - weight.dequantize()).norm() / matrix.double().norm())


@pytest.mark.parametrize(("method", "limit"), [("search", 0.082), ("rtn", 0.096)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_error_on_gaussian_weights(device, dtype, method, limit):
    matrix = torch.randn(256, 1024).to(device, dtype)
    before = matrix.clone()
    assert relative_error(matrix, quantize(matrix, method)) <= limit
    assert same_bits(matrix, before)


@each_method
def test_a_matrix_that_nvfp4_can_hold_is_kept_exactly(device, method):
    matrix = quantize(
        torch.randn(32, 128, device=device), "rtn", torch.tensor(2.0**-9)
    ).dequantize()
    assert torch.equal(quantize(matrix, method, torch.tensor(2.0**-9)).dequantize(), matrix)


@each_method
def test_zeros_stay_zero(device, method):
    matrix = torch.randn(4, 64, device=device)
    matrix[0], matrix[1, 16:32], matrix[2, 5] = 0, 0, 0
    restored = quantize(matrix, method).dequantize()
    assert restored.isfinite().all()
    assert not restored[matrix == 0].any()


@each_method
@pytest.mark.parametrize("shape", [(4, 70), (0, 64), (4, 0)])
def test_a_matrix_of_zeros_or_of_nothing(device, method, shape):
    matrix = torch.zeros(shape, device=device)
    weight = NVFP4Weight.from_stored(**quantize(matrix, method).to_stored(), in_features=shape[1])
    assert torch.equal(weight.dequantize(), matrix)


@each_method
def test_an_outlier_a_million_times_the_rest(device, method):
    matrix = torch.randn(8, 64, device=device)
    matrix[0, 0], matrix[1] = 1e6, 0
    weight = quantize(matrix, method)
    restored = weight.dequantize()
    assert restored[0, 0].item() == pytest.approx(1e6, rel=2**-22)
    assert not restored[1].any()
    # The rest lie on the grid of the smallest scale, whose widest step is 2.
    assert (restored - matrix)[2:].abs().max() <= 2**-9 * weight.global_scale


@each_method
@pytest.mark.parametrize("size", [1e-45, 1e-38, 1e-20, 1e20, torch.finfo(torch.float32).max])
def test_extreme_sizes_give_valid_finite_weights(device, method, size):
    matrix = torch.linspace(-1, 1, 256, device=device).reshape(4, 64) * size
    restored = NVFP4Weight.from_stored(**quantize(matrix, method).to_stored()).dequantize()
    assert ((restored.double() - matrix).abs() <= matrix.abs().max()).all()


@given(rows=st.integers(1, 9), columns=st.integers(1, 200), seed=st.integers(0, 99))
def test_layout_and_neighbouring_rows_do_not_matter(rows, columns, seed):
    matrix = torch.randn(columns, rows, generator=torch.Generator().manual_seed(seed)).T
    whole = quantize(matrix)
    last = quantize(matrix[-1:].contiguous(), global_scale=whole.global_scale)
    assert torch.equal(whole.dequantize()[-1:], last.dequantize())


def test_a_matrix_taken_in_several_runs_of_rows():
    row = torch.randn(1, 4096)
    assert torch.equal(
        quantize(row.expand(150, -1)).dequantize(), quantize(row).dequantize().expand(150, -1)
    )


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("dtype", DTYPES)
def test_nan_and_infinity_are_refused_by_name(device, dtype, value):
    matrix = torch.randn(40, 100).to(device, dtype)
    matrix[23, 7] = value
    with pytest.raises(NVFP4Error, match=rf"fc\.weight holds {value} at row 23, column 7"):
        quantize(matrix, name="fc.weight")


@pytest.mark.parametrize(
    "matrix",
    [
        torch.zeros(64),
        torch.zeros(2, 4, 64),
        torch.zeros(4, 64, dtype=torch.uint8),
        torch.zeros(4, 64, dtype=torch.float8_e4m3fn),
        torch.zeros(4, 64, device="meta"),
    ],
)
def test_what_is_not_a_matrix_of_floats_is_refused_by_name(matrix):
    with pytest.raises(NVFP4Error, match=r"fc\.weight is"):
        quantize(matrix, name="fc.weight")


def test_an_unknown_method_is_refused():
    with pytest.raises(NVFP4Error, match="choose from search, rtn"):
        quantize(torch.zeros(1, 64), "best")


def test_the_global_scale_puts_the_largest_weight_at_the_top_of_both_ranges():
    assert global_scale_for(absmax(torch.tensor([[1.0, -6 * 448 * 4]]))) == 4


def test_squared_error_gives_the_relative_error(device):
    matrix = torch.randn(150, 4000, device=device)
    weight = quantize(matrix)
    error, total = squared_error(matrix, weight)
    assert math.sqrt(error / total) == pytest.approx(relative_error(matrix, weight), rel=1e-9)
