"""Layers that engines run as one matrix, such as q, k and v, share a global scale."""

from collections.abc import Iterable

import torch
from torch import Tensor

from nvfp4_linear.checkpoint.names import fused_group
from nvfp4_linear.quantize.matrix import absmax, global_scale_for


def shared_global_scales(
    matrices: Iterable[tuple[str, Tensor]], headroom: float = 1
) -> dict[str, Tensor]:
    """Each layer's, on the CPU. Refuses by name a matrix that cannot be quantized."""
    layers = {layer: float(absmax(matrix, f"{layer}.weight")) for layer, matrix in matrices}
    largest: dict[str, float] = {}
    for layer, value in layers.items():
        largest[fused_group(layer)] = max(value, largest.get(fused_group(layer), 0))
    values = {layer: largest[fused_group(layer)] * headroom for layer in layers}
    return {
        layer: global_scale_for(torch.tensor(value, dtype=torch.float64, device="cpu"))
        for layer, value in values.items()
    }
