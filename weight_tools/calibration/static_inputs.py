"""Inputs rounded as other engines round them in a W4A4 layer: under its stored input scale."""

from collections.abc import Mapping
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from nvfp4_linear.calibration.hooks import on_input
from nvfp4_linear.format import BLOCK, E2M1_MAX, decode_e4m3, encode_e4m3, round_to_e2m1


def round_static(x: Tensor, scale: float) -> Tensor:
    """The NVFP4 values for float32 x [..., K]. A block that is too small for E4M3 becomes zeros."""
    columns = x.shape[-1]
    blocks = (pad(x, (0, -columns % BLOCK)) if columns % BLOCK else x).unflatten(-1, (-1, BLOCK))
    magnitudes = blocks.abs()
    largest = magnitudes.amax(dim=-1, keepdim=True)
    steps = decode_e4m3(encode_e4m3(largest / (E2M1_MAX * scale))).mul_(scale)
    codes = round_to_e2m1(magnitudes.div_(steps.clamp(min=torch.finfo(torch.float32).tiny)))
    return codes.mul_(steps).copysign_(blocks).flatten(-2)[..., :columns]


def static_inputs(
    linears: Mapping[str, nn.Module], scales: Mapping[str, float]
) -> AbstractContextManager[None]:
    """Round the inputs of the layers that have a scale."""
    scaled = {layer: linear for layer, linear in linears.items() if layer in scales}
    return on_input(scaled, lambda layer, x: round_static(x, scales[layer]))
