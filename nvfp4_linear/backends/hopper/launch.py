"""The host side of the Hopper kernels: what a `Fusion` and a `Routing` make of their arguments."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from nvfp4_linear.backends.cuda.cost import Chip
from nvfp4_linear.backends.cuda.launch import Kernels, Launch, Routing, empty
from nvfp4_linear.backends.cuda.schedule import ceildiv
from nvfp4_linear.backends.cuda.tiling import ROW_ALIGNMENT, WARP
from nvfp4_linear.backends.hopper.layout import ATOM, ATOM_BYTES, ATOM_WORDS
from nvfp4_linear.backends.hopper.tiling import QUANTIZER_THREADS, QUANTIZER_VECTORS, SPREAD_BLOCKS
from nvfp4_linear.fusion import SQUARES_WIDTH, UNFUSED, Fused, Fusion, Step
from nvfp4_linear.moe.activation import Activation
from nvfp4_linear.weight import Prepared

_MAX_NORM_COLUMNS = QUANTIZER_THREADS * QUANTIZER_VECTORS[True] * ROW_ALIGNMENT
QUANTIZERS = [(has_norm, is_spread) for has_norm in (False, True) for is_spread in (False, True)]
UPCOMING_BYTES = 10 << 20  # of the next linear's weights, asked for at the end of a multiply


class HopperKernels(Kernels):
    takes_unsorted_routes = True

    def options(self) -> dict[str, Any]:
        experts = super().options() | {"top": 0, "groups_are_ready": 0}
        no_floats = self.absent(torch.float32, 0)
        epilogue = {"TokenScale": no_floats, "Squares": no_floats, "steps": 0} | _gate(Activation())
        upcoming = {"Upcoming": self.absent(torch.int32, 0, ATOM_WORDS), "upcoming_atoms": 0}
        return experts | epilogue | self.norm_options() | upcoming

    def norm_options(self) -> dict[str, Any]:
        no_matrix = self.absent(self.dtype, 0)
        norm = {"Residual": no_matrix, "NormWeight": self.absent(self.dtype)}
        return norm | {"NewResidual": no_matrix, "eps": 0.0}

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
        options = _options(y, fusion, routing)
        launch(x, prepared, bias, y, options)
        return Fused(y, options.get("NewResidual"), options.get("Squares"))


class FP8Kernels(HopperKernels):
    """The quantizer runs first, and takes on the norm, or the scatter of experts' inputs."""

    scatters = True

    @functools.cached_property
    def quantizer_options(self) -> dict[str, Any]:
        rows = {"Rows": self.absent(torch.int32, 0), "has_rows": 0, "x_is_sorted": 0}
        return rows | {"is_for_experts": 0} | self.norm_options()

    @staticmethod
    def norm_steps(dtype: torch.dtype, columns: int) -> Step:
        return Step.ADD_NORM if columns <= _MAX_NORM_COLUMNS else Step.NONE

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
        x8, scales, residual = self.quantize(x, fusion, routing, len(y))
        options = _options(y, fusion, routing) | {"TokenScale": scales, "groups_are_ready": 1}
        launch(x8, prepared, bias, y, options)
        return Fused(y, residual)

    def quantize(
        self, x: Tensor, fusion: Fusion = UNFUSED, routing: Routing | None = None, height: int = 0
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """FP8 values, their scales and any new residual. Sorted routes fill `height` rows."""
        (items, columns), has_norm = x.shape, Step.ADD_NORM in fusion.steps
        options = self.quantizer_options | (_norm(fusion) if has_norm else {})
        options["is_for_experts"] = int(routing is not None)
        if routing is None or routing.rows is None:
            height = items
        else:
            rows = routing.rows.view(-1, 1) if routing.x_is_sorted else routing.rows
            options |= {"Rows": rows, "has_rows": 1, "x_is_sorted": int(routing.x_is_sorted)}
            items = len(rows)
        x8 = empty((height, ceildiv(columns, ATOM) * ATOM), torch.uint8)
        scales = empty((height, 1), torch.float32)
        lanes_log2, is_spread = _plan_quantizer(items, columns, has_norm, self.device)
        quantizer = self.helpers[QUANTIZERS.index((has_norm, is_spread))]
        quantizer(x, x8, scales, items, lanes_log2, *options.values())
        return x8, scales, options["NewResidual"] if has_norm else None


def _options(y: Tensor, fusion: Fusion, routing: Routing | None) -> dict[str, Any]:
    """Of the multiply."""
    options: dict[str, Any] = {}
    if routing is not None:
        options |= {"Groups": routing.groups, "top": routing.top}
        options["groups_are_ready"] = int(routing.is_ready)
    if fusion is not UNFUSED:
        options |= {"steps": fusion.steps.value} | _prefetch(fusion.upcoming)
        if Step.ACTIVATE in fusion.steps:
            options |= _gate(fusion.activation)
        if Step.ADD in fusion.steps:
            squares = empty((len(y), ceildiv(y.shape[1], SQUARES_WIDTH)), torch.float32)
            options |= _norm(fusion) | {"Squares": squares}
        if Step.NORMALIZE in fusion.steps:
            options |= {"TokenScale": fusion.squares, "eps": fusion.eps}
    return options


@functools.lru_cache(maxsize=1 << 14)
def _plan_quantizer(
    items: int, columns: int, has_norm: bool, device: torch.device
) -> tuple[int, bool]:
    """The log2 of a token's threads, and whether the blocks are few enough to be spread.

    Few tokens get more threads each, unless that would reorder a norm's sum.
    """
    vectors = 2 if has_norm else min(ceildiv(items * columns, 1 << 18), QUANTIZER_VECTORS[False])
    lanes = ceildiv(columns, ROW_ALIGNMENT * vectors)
    log2 = (min(max(lanes, WARP), QUANTIZER_THREADS) - 1).bit_length()
    blocks = ceildiv(items << log2, QUANTIZER_THREADS)
    return log2, blocks <= SPREAD_BLOCKS * Chip.of(device).sms


def _prefetch(weight: Tensor | None) -> dict[str, Any]:
    if weight is None or weight.shape[2:] != (ATOM_WORDS,) or not weight.numel():
        return {}
    strips, across, _ = weight.shape
    return {
        "Upcoming": weight,
        "upcoming_atoms": min(across, UPCOMING_BYTES // (strips * ATOM_BYTES)),
    }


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
