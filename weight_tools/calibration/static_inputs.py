"""Inputs rounded as other engines round them in a W4A4 layer: under its stored input scale."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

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


class StaticInputs:
    """Rounds the inputs of the layers that have a scale, while it `is_on`."""

    def __init__(self, scales: Mapping[str, float]) -> None:
        self._scales, self.is_on = scales, True

    @contextmanager
    def attached(self, linears: Mapping[str, nn.Module]) -> Iterator[None]:
        with on_input({n: x for n, x in linears.items() if n in self._scales}, self._round):
            yield

    def _round(self, layer: str, x: Tensor) -> Tensor | None:
        return round_static(x, self._scales[layer]) if self.is_on else None
