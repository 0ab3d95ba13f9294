"""The implementations that are compared, each built from the same weight."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from nvfp4_linear import NVFP4Linear
from nvfp4_linear.backends import choose_backend
from nvfp4_linear.backends.chips import architecture
from nvfp4_linear.format import BLOCK, E4M3_MAX
from nvfp4_linear.precision import precision_of, settle
from nvfp4_linear.weight import NVFP4Weight
from weight_tools.gpu.shapes import Shape

Layer = Callable[[Tensor], Tensor]
Maker = Callable[[NVFP4Weight], Layer]  # each layer gets its own copy of the weight

OURS, OURS_FP8 = "nvfp4_tl", "nvfp4_tl fp8"
CUBLAS, HUMMING, W8A8 = "cuBLAS bf16", "Humming", "FP8 W8A8"


class Contender(NamedTuple):
    make: Maker
    precisions: Sequence[str]  # its result is the reference's at one of these
    takes_fp8: bool = False  # its input is rounded beforehand, and that is not timed


def contenders(shape: Shape, backend: str, activations: str) -> dict[str, Contender]:
    device = torch.device("cuda")
    own = choose_backend(device, backend, activations, torch.bfloat16).backend
    precisions = [settle(each, activations) for each in own.precisions]
    if precision_of(activations) != "auto":
        precisions = ["a16", activations]
    chosen = {OURS: Contender(partial(_ours, backend, activations), precisions)}
    if activations == "auto" and "fp8" in own.precisions_on(architecture(device)):
        chosen[OURS_FP8] = Contender(partial(_ours, own.name, "fp8"), ("fp8",))
    chosen[CUBLAS] = Contender(_cublas, ("a16",))
    if shape.columns % BLOCK == 0:
        if find_spec("humming"):
            chosen[HUMMING] = Contender(_humming, ("a16",))
        has_fp8 = torch.version.hip is None and torch.cuda.get_device_capability() >= (8, 9)
        if has_fp8 and shape.rows % BLOCK == 0:
            chosen[W8A8] = Contender(_w8a8, ("a16",), takes_fp8=True)
    return chosen


def _ours(backend: str, activations: str, weight: NVFP4Weight) -> Layer:
    codes, scales, global_scale = weight.to_stored().values()
    return NVFP4Linear.from_packed(
        codes,
        scales,
        global_scale,
        in_features=weight.in_features,
        backend=backend,
        activations=activations,
    )


def _cublas(weight: NVFP4Weight) -> Layer:
    dense = weight.dequantize().bfloat16()
    return lambda x: linear(x, dense)


def _w8a8(weight: NVFP4Weight) -> Layer:
    """cuBLASLt at its fastest: one scale for each operand, and no promotion."""
    matrix = weight.dequantize()
    scale = matrix.abs().max() / E4M3_MAX
    values, one = (matrix / scale).to(torch.float8_e4m3fn).T, torch.ones_like(scale)
    return lambda x: torch._scaled_mm(
        x, values, one, scale, out_dtype=torch.bfloat16, use_fast_accum=True
    )


def _humming(weight: NVFP4Weight) -> Layer:
    """With the padding that vLLM asks of it."""
    from humming.layer import HummingLayer

    columns = weight.in_features
    layer = HummingLayer(
        weight.out_features,
        columns,
        {"quant_method": "modelopt", "quant_algo": "nvfp4"},
        torch_dtype=torch.bfloat16,
        pad_n_to_multiple=256,
        pad_k_to_multiple=128,
    ).to(weight.codes.device)
    scales = weight.scales[:, : columns // BLOCK].contiguous()
    layer.load_from_tensors(
        {
            "weight": weight.codes[:, : columns // 2].contiguous(),
            "weight_scale": scales.view(torch.float8_e4m3fn),
            "weight_scale_2": weight.global_scale.reshape(1),
        }
    )
    layer.transform()
    return layer
