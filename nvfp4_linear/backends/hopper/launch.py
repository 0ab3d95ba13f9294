"""The host side of the Hopper kernels: what a `Fusion` and a `Routing` make of their arguments."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from nvfp4_linear.backends.cuda.launch import Kernels, Launch, Routing, empty
from nvfp4_linear.backends.cuda.schedule import ceildiv
from nvfp4_linear.backends.cuda.tiling import ROW_ALIGNMENT, WARP
from nvfp4_linear.backends.hopper.layout import ATOM, ATOM_BYTES, ATOM_WORDS
from nvfp4_linear.backends.hopper.tiling import QUANTIZER_THREADS, QUANTIZER_VECTORS
from nvfp4_linear.fusion import SQUARES_WIDTH, UNFUSED, Fused, Fusion, Step
from nvfp4_linear.moe.activation import Activation
from nvfp4_linear.weight import Prepared

PROLOGUES = (Step.NONE, Step.ADD_NORM, Step.ACTIVATE_INPUT)  # the quantizer is built with each
_QUANTIZER_COLUMNS = QUANTIZER_THREADS * QUANTIZER_VECTORS * ROW_ALIGNMENT  # in one round
UPCOMING_BYTES = 10 << 20  # of the next linear's weights, asked for at the end of a multiply
OWN_BYTES = 4 << 20  # of this one's, asked for by the quantizer


class A16Kernels(Kernels):
    takes_unsorted_routes = True

    def options(self) -> dict[str, Any]:
        experts = super().options() | {"top": 0, "groups_are_ready": 0}
        no_floats = self.absent(torch.float32, 0)
        scales = {"TokenScale": no_floats, "steps": 0}
        return experts | scales | self.fusion_options() | {"Squares": no_floats}

    def fusion_options(self) -> dict[str, Any]:
        no_matrix = self.absent(self.dtype, 0)
        norm = {"Residual": no_matrix, "NormWeight": self.absent(self.dtype)}
        norm |= {"NewResidual": no_matrix, "eps": 0.0}
        upcoming = {"Upcoming": self.absent(torch.int32, 0, ATOM_WORDS), "upcoming_atoms": 0}
        return norm | _gate(Activation()) | upcoming

    @classmethod
    def fuses(cls, fusion: Fusion, dtype: torch.dtype, prepared: Prepared, columns: int) -> bool:
        is_gated = prepared.weight_scale.shape[-1] == 2
        steps = Step.ACTIVATE if is_gated and _gate(fusion.activation) else Step.NONE
        if dtype == torch.bfloat16:  # h x norm weight could overflow float16
            steps |= Step.NORMALIZE if is_gated else Step.NORMALIZE | Step.ADD
        return fusion.steps in steps

    def multiply(
        self,
        launch: Launch,
        x: Tensor,
        prepared: Prepared,
        bias: Tensor | None,
        y: Tensor,
        fusion: Fusion = UNFUSED,
        routing: Routing | None = None,
    ) -> Fused:
        options = _expert_map(routing) | _prefetch(fusion.upcoming, UPCOMING_BYTES)
        if steps := fusion.steps:
            options["steps"] = steps.value
            if Step.ACTIVATE in steps:
                options |= _gate(fusion.activation)
            if Step.ADD in steps:
                squares = empty((len(y), ceildiv(y.shape[1], SQUARES_WIDTH)), torch.float32)
                options |= _norm(fusion) | {"Squares": squares}
            if Step.NORMALIZE in steps:
                options |= {"TokenScale": fusion.squares, "eps": fusion.eps}
        launch(x, prepared, bias, y, options)
        return Fused(y, options.get("NewResidual"), options.get("Squares"))


class FP8Kernels(A16Kernels):
    """The quantizer runs first, and takes on the prologue and the scatter of experts' inputs."""

    scatters = True

    @functools.cached_property
    def quantizer_options(self) -> dict[str, Any]:
        rows = {"Rows": self.absent(torch.int32, 0), "has_rows": 0, "x_is_sorted": 0}
        return rows | self.fusion_options()

    @classmethod
    def fuses(cls, fusion: Fusion, dtype: torch.dtype, prepared: Prepared, columns: int) -> bool:
        steps = Step.ACTIVATE_INPUT if _gate(fusion.activation) else Step.NONE
        return fusion.steps in steps | (Step.ADD_NORM if columns <= _QUANTIZER_COLUMNS else steps)

    def multiply(
        self,
        launch: Launch,
        x: Tensor,
        prepared: Prepared,
        bias: Tensor | None,
        y: Tensor,
        fusion: Fusion = UNFUSED,
        routing: Routing | None = None,
    ) -> Fused:
        own = None if routing else prepared.weight
        x8, scales, residual = self.quantize(x, fusion._replace(upcoming=own), routing, len(y))
        options = _expert_map(routing and routing._replace(is_ready=True))
        options |= _prefetch(fusion.upcoming, UPCOMING_BYTES) | {"TokenScale": scales}
        launch(x8, prepared, bias, y, options)
        return Fused(y, residual)

    def quantize(
        self, x: Tensor, fusion: Fusion = UNFUSED, routing: Routing | None = None, height: int = 0
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """FP8 values, their scales and any new residual. Sorted routes fill `height` rows."""
        items, columns = x.shape
        options = self.quantizer_options | _prefetch(fusion.upcoming, OWN_BYTES)
        residual = None
        if fusion.steps == Step.ADD_NORM:
            options |= _norm(fusion)
            residual = options["NewResidual"]
        elif fusion.steps == Step.ACTIVATE_INPUT:
            options |= _gate(fusion.activation)
            columns //= 2
        if routing is None or routing.rows is None:
            height = items
        else:
            rows = routing.rows.view(-1, 1) if routing.x_is_sorted else routing.rows
            options |= {"Rows": rows, "has_rows": 1, "x_is_sorted": int(routing.x_is_sorted)}
            items = len(rows)
        x8 = empty((height, ceildiv(columns, ATOM) * ATOM), torch.uint8)
        scales = empty((height, 1), torch.float32)
        kernel = self.helpers[PROLOGUES.index(fusion.steps)]
        kernel(x, x8, scales, items, _lanes_log2(items, columns, fusion.steps), *options.values())
        return x8, scales, residual


@functools.lru_cache(maxsize=1 << 14)
def _lanes_log2(items: int, columns: int, prologue: Step) -> int:
    """Few tokens are spread over more threads, unless that would reorder a norm's sum."""
    is_spread = items <= 256 and prologue != Step.ADD_NORM
    lanes = ceildiv(columns, ROW_ALIGNMENT * (1 if is_spread else QUANTIZER_VECTORS))
    return (min(max(lanes, WARP), QUANTIZER_THREADS) - 1).bit_length()


def _expert_map(routing: Routing | None) -> dict[str, Any]:
    if routing is None:
        return {}
    return {"Groups": routing.groups, "top": routing.top, "groups_are_ready": int(routing.is_ready)}


def _prefetch(weight: Tensor | None, budget: int) -> dict[str, Any]:
    if weight is None or weight.shape[2:] != (ATOM_WORDS,) or not weight.numel():
        return {}
    strips, across, _ = weight.shape
    return {"Upcoming": weight, "upcoming_atoms": min(across, budget // (strips * ATOM_BYTES))}


def _norm(fusion: Fusion) -> dict[str, Any]:
    assert fusion.residual is not None
    new = empty(tuple(fusion.residual.shape), fusion.residual.dtype)
    inputs = {"Residual": fusion.residual, "NormWeight": fusion.norm_weight, "eps": fusion.eps}
    return inputs | {"NewResidual": new}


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
