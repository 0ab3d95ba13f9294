"""Imitate in float32 what each activation setting does to a quantized layer's input."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from nvfp4_linear.format import BLOCK, E4M3_MAX, decode_e4m3, round_to_e2m1
from nvfp4_linear.quantize import global_scale_for
from nvfp4_linear.quantize.scales import plain_scales

FP8_BLOCK = 128


def to_fp8(x: Tensor) -> Tensor:
    """E4M3, with a scale for each token's every 128 columns."""
    blocks = _blocks(x, FP8_BLOCK)
    largest = blocks.abs().amax(dim=-1, keepdim=True)
    step = (largest / E4M3_MAX).clamp_(min=torch.finfo(torch.float32).tiny)
    rounded = (blocks / step).clamp_(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)
    return (rounded.float() * step).flatten(-2)[..., : x.shape[-1]]


def to_fp4(x: Tensor) -> Tensor:
    """NVFP4 by plain rounding, with a global scale for each token."""
    blocks = _blocks(x, BLOCK)
    token_scale = global_scale_for(blocks.abs().amax(dim=(-2, -1), keepdim=True))
    magnitudes = blocks.abs() / token_scale
    step = decode_e4m3(plain_scales(magnitudes)).unsqueeze(-1)
    rounded = round_to_e2m1(magnitudes / step) * step * token_scale
    return rounded.copysign(blocks).flatten(-2)[..., : x.shape[-1]]


def _blocks(x: Tensor, size: int) -> Tensor:
    return pad(x, (0, -x.shape[-1] % size)).unflatten(-1, (-1, size))


ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "a16": lambda x: x,
    "fp8": to_fp8,
    "fp4": to_fp4,
}
