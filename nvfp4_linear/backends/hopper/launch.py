"""The host side of the Hopper kernels: what a `Fusion` and a `Routing` make of their arguments."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from nvfp4_linear.backends.cuda.fp8 import QuantizingKernels
from nvfp4_linear.backends.cuda.launch import Kernels, Routing, empty, norm_arguments
from nvfp4_linear.fusion import UNFUSED, Fusion, Step, squares_shape
from nvfp4_linear.moe.activation import Activation
from nvfp4_linear.weight import Prepared


class HopperKernels(Kernels):
    takes_unsorted_routes = True

    def options(self) -> dict[str, Any]:
        experts = super().options() | {"top": 0, "groups_are_ready": 0}
        late = {"LateX": self.absent(self.dtype, 0), "Progress": self.absent(torch.int32)}
        no_floats = self.absent(torch.float32, 0)
        epilogue = {"TokenScale": no_floats, "Squares": no_floats, "steps": 0} | _gate(Activation())
        return experts | late | epilogue | self.no_norm()

    @classmethod
    def fuses(cls, fusion: Fusion, dtype: torch.dtype, prepared: Prepared, columns: int) -> bool:
        steps = cls.norm_steps(dtype, columns)
        if prepared.weight_scale.shape[-1] == 2:  # its rows are paired
            steps = steps & ~Step.ADD | (Step.ACTIVATE if _gate(fusion.activation) else Step.NONE)
        return fusion.steps in steps

    @staticmethod
    def norm_steps(dtype: torch.dtype, columns: int) -> Step:
        """Before it is normalized, h x norm weight could overflow float16."""
        return Step.ADD | Step.NORMALIZE if dtype == torch.bfloat16 else Step.NONE

    def call_options(self, y: Tensor, fusion: Fusion, routing: Routing | None) -> dict[str, Any]:
        options: dict[str, Any] = {}
        if routing is not None:
            options |= {"Groups": routing.groups, "top": routing.top}
            options["groups_are_ready"] = int(routing.is_ready)
        if fusion is not UNFUSED:
            options["steps"] = fusion.steps.value
            if Step.ACTIVATE in fusion.steps:
                options |= _gate(fusion.activation)
            if Step.ADD in fusion.steps:
                squares = empty(squares_shape(*y.shape), torch.float32)
                options |= norm_arguments(fusion) | {"Squares": squares}
            if Step.NORMALIZE in fusion.steps:
                options |= {"TokenScale": fusion.squares, "eps": fusion.eps}
        return options


class FP8Kernels(QuantizingKernels, HopperKernels):
    on_hopper = True


@functools.cache
def _gate(activation: Activation) -> dict[str, Any]:
    """As epilogue.Gate takes it, or nothing if it is not of that form."""
    kind, gated, gate_limit, up_limit, alpha, offset = activation.fields
    gelu = math.sqrt(8 / math.pi)  # (1 + tanh(z)) / 2 is sigmoid(2z)
    slopes = {"silu": (alpha, 0), "gelu_tanh": (gelu, gelu * 0.044715)}
    if not gated or kind not in slopes:
        return {}
    names = "gate_limit", "up_limit", "linear", "cubic", "offset"
    return dict(zip(names, map(float, (gate_limit, up_limit, *slopes[kind], offset)), strict=True))
