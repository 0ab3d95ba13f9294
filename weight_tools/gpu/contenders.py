"""The implementations that are compared, each built from the same weight."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor
from torch.nn.functional import linear

from nvfp4_linear import NVFP4Linear
from nvfp4_linear.format import BLOCK
from nvfp4_linear.weight import NVFP4Weight

Layer = Callable[[Tensor], Tensor]
Maker = Callable[[NVFP4Weight], Layer]  # each layer gets its own copy of the weight

OURS, CUBLAS, HUMMING = "nvfp4_tl", "cuBLAS bf16", "Humming"


def contenders(in_features: int, backend: str, activations: str) -> dict[str, Maker]:
    makers: dict[str, Maker] = {OURS: partial(_ours, backend, activations), CUBLAS: _cublas}
    if find_spec("humming") and in_features % BLOCK == 0:
        makers[HUMMING] = _humming
    return makers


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
