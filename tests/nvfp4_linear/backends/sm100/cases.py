"""cuBLAS's block-scaled matmul, written out from its manual."""

import torch
from torch import Tensor

from nvfp4_linear.weight import NVFP4Weight

_SCALED_MM = torch._scaled_mm


def published_offsets(rows: int, blocks: int) -> Tensor:
    """Where each scale lies, by "1D Block Scaling Factors Layout". `blocks` is a multiple of 4."""
    outer, inner = torch.arange(rows)[:, None], torch.arange(blocks)
    tile = (inner // 4 * 4 + outer // 128 * blocks) * 128
    return tile + (outer % 32) * 16 + (outer % 128 // 32) * 4 + inner % 4


def scaled_mm(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, out_dtype) -> Tensor:
    """Stands in for `torch._scaled_mm`, whose checks of the arguments run on the meta device."""
    shaped = (
        torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device="meta")
        for each in (a, b, scale_a, scale_b)
    )
    assert _SCALED_MM(*shaped, out_dtype=out_dtype).shape == (len(a), b.shape[1])

    def values(codes: Tensor, swizzled: Tensor) -> Tensor:
        assert codes.is_contiguous() and codes.data_ptr() % 16 == swizzled.data_ptr() % 16 == 0
        codes, swizzled = codes.view(torch.uint8), swizzled.view(torch.uint8)
        scales = swizzled[published_offsets(len(codes), codes.shape[1] // 8)]
        one = torch.ones((), device=codes.device)
        return NVFP4Weight(codes, scales, one, codes.shape[1] * 2).dequantize().double()

    return (values(a, scale_a) @ values(b.T, scale_b).T).to(out_dtype)
