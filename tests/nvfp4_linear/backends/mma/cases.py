"""What the tests of the FP8 quantizer on a GPU and on the CPU both ask of it."""

import torch

from nvfp4_linear import fp8


def assert_rounded(x, x8, token_scales):
    """As the reference rounds, with zeros for padding, and NaN in a token that was not finite."""
    found = fp8.FP8Matrix(x8.view(torch.float8_e4m3fn), token_scales).dequantize()
    is_finite, columns = x.isfinite().all(dim=1), x.shape[1]
    assert torch.equal(found[is_finite, :columns], fp8.round_tokens(x).dequantize()[is_finite])
    assert not found[is_finite, columns:].any()
    assert found[~is_finite].isnan().any(dim=1).all()
