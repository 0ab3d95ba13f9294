import pytest
import torch

from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.quantize import absmax, global_scale_for, quantize
from nvfp4_linear.quantize.gptq import quantize_gptq
from nvfp4_linear.weight import NVFP4Weight


def gptq(matrix, hessian):
    return quantize_gptq(matrix, hessian, global_scale_for(absmax(matrix)))


def correlated(tokens, columns):
    return torch.randn(tokens, columns) @ (
        torch.randn(columns, columns) * torch.rand(columns, 1) ** 4
    )


def output_error(matrix, weight, x):
    return float((x @ (matrix - weight.dequantize()).T).square().sum())


@pytest.mark.parametrize("columns", [72, 128])
def test_the_output_error_is_under_half_that_of_search(columns, device):
    matrix, x = torch.randn(48, columns).to(device), correlated(2000, columns).to(device)
    weight = gptq(matrix, x.T @ x)
    assert output_error(matrix, weight, x) < 0.5 * output_error(matrix, quantize(matrix), x)
    stored = NVFP4Weight.from_stored(*weight.to_stored().values(), columns)
    stored.check_padding()
    assert stored.dequantize().equal(weight.dequantize())


@pytest.mark.parametrize("hessian", [torch.eye(80), torch.zeros(80, 80)], ids=["eye", "zeros"])
def test_with_nothing_to_correct_it_is_the_search(hessian):
    matrix = torch.randn(32, 80)
    assert gptq(matrix, hessian).dequantize().equal(quantize(matrix).dequantize())


@pytest.mark.parametrize("size", [1e-12, 1.0, 1e12])
def test_a_singular_hessian_of_any_size_works(size):
    matrix, x = torch.randn(32, 64), torch.randn(3, 64)
    x[:, 5:30] = 0
    weight = gptq(matrix, x.T @ x * size)
    assert output_error(matrix, weight, x) < output_error(matrix, quantize(matrix), x)
    assert torch.dist(weight.dequantize(), matrix) < 0.15 * matrix.norm()


def test_zero_rows_stay_zero_beside_an_outlier():
    matrix, x = torch.randn(8, 5), correlated(100, 5)
    matrix[0], matrix[1, 2] = 0, 1e6
    weight = gptq(matrix, x.T @ x)
    assert not weight.codes[0].any()
    assert not weight.scales[0].any()
    assert weight.dequantize()[1, 2] == pytest.approx(1e6, rel=0.01)


def test_a_hessian_with_nan_is_refused():
    with pytest.raises(NVFP4Error, match="Hessian is not finite"):
        gptq(torch.randn(4, 16), torch.full((16, 16), torch.nan))
