import pytest
import torch

from nvfp4_linear.quantize import quantize
from weight_tools.evaluator.activations import to_fp4, to_fp8


def test_fp4_is_plain_rounding_of_each_token_alone():
    x = torch.randn(4, 72) * torch.tensor([[1e-4], [1.0], [1e4], [0.0]])
    expected = torch.cat([quantize(token, "rtn").dequantize() for token in x.split(1)])
    assert to_fp4(x).equal(expected)


@pytest.mark.parametrize("size", [1e-4, 1.0, 1e4])
def test_fp8_keeps_four_bits_beside_an_outlier_in_another_block(size):
    x = (torch.rand(2, 3, 200) + 1) * size
    x[..., :128] *= 1e6
    assert 2**-6 < (to_fp8(x) / x - 1).abs().max() <= 2**-4
    assert not to_fp8(x * 0).any()
