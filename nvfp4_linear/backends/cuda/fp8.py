"""The host side of a family that multiplies in FP8: the quantizer runs first."""

import functools
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from nvfp4_linear.backends.cuda.cost import Chip
from nvfp4_linear.backends.cuda.launch import Kernels, Launch, Routing, empty, norm_arguments
from nvfp4_linear.backends.cuda.schedule import ceildiv
from nvfp4_linear.backends.cuda.tiling import ROW_ALIGNMENT, WARP
from nvfp4_linear.format import padded_columns
from nvfp4_linear.fusion import UNFUSED, Fused, Fusion, Step
from nvfp4_linear.weight import Prepared

THREADS = 256  # few enough to start beside a multiply, unless the quantizer is spread
VECTORS = {False: 8, True: 4}  # that a thread holds, without and with a norm
SPREAD_BLOCKS = 2  # of a spread quantizer, that an SM has room for
_COUNTED_TOKENS = 128  # below the `block_m` of any tiling that rounds, so each tile has a counter


class Late(NamedTuple):
    """The last tokens, which the quantizer leaves to the multiply. See hopper/rounding.py."""

    tokens: int
    progress: Tensor


class QuantizingKernels(Kernels):
    """The quantizer also takes on a norm, or the scatter of experts' inputs."""

    scatters = True
    on_hopper: ClassVar[bool] = False  # so X is in WGMMA's order, and few blocks are spread

    @classmethod
    def quantizers(cls) -> tuple[tuple[Any, ...], ...]:
        """The family's `helpers`."""
        return tuple(
            ("cuda.quantizer", has_norm, is_spread, cls.on_hopper)
            for is_spread in (False, True)[: 1 + cls.on_hopper]
            for has_norm in (False, True)
        )

    @staticmethod
    def norm_steps(dtype: torch.dtype, columns: int) -> Step:
        return Step.ADD_NORM if columns <= THREADS * VECTORS[True] * ROW_ALIGNMENT else Step.NONE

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
        options = self.call_options(y, fusion, routing and routing._replace(is_ready=True))
        late = None
        if launch.late_tokens and routing is None and Step.ADD_NORM not in fusion.steps:
            late = Late(launch.late_tokens, empty((2 + len(x) // _COUNTED_TOKENS,), torch.int32))
            options |= {"LateX": x[-late.tokens :], "Progress": late.progress}
        x8, scales, residual = self.quantize(x, fusion, routing, len(y), late)
        launch.run(x8, prepared, bias, y, options | {"TokenScale": scales})
        return Fused(y, residual)

    def quantize(
        self,
        x: Tensor,
        fusion: Fusion = UNFUSED,
        routing: Routing | None = None,
        height: int = 0,
        late: Late | None = None,
        is_spread: bool | None = None,  # by default, if all of its blocks can run at once
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """FP8 values, their scales and any new residual. Sorted routes fill `height` rows."""
        (items, columns), has_norm = x.shape, Step.ADD_NORM in fusion.steps
        options = self._quantizer_options | (norm_arguments(fusion) if has_norm else {})
        options["is_for_experts"] = int(routing is not None)
        if routing is None or routing.rows is None:
            height = items
        else:
            rows = routing.rows.view(-1, 1) if routing.x_is_sorted else routing.rows
            options |= {"Rows": rows, "has_rows": 1, "x_is_sorted": int(routing.x_is_sorted)}
            items = len(rows)
        if late:
            items, options["Zeroed"] = items - late.tokens, late.progress
        x8 = empty((height, padded_columns(columns)), torch.uint8)
        scales = empty((height, 1), torch.float32)
        lanes_log2 = _lanes_log2(items, columns, has_norm)
        if is_spread is None:
            is_spread = self.on_hopper and items << lanes_log2 <= self._spread_threads
        self.helpers[2 * is_spread + has_norm](x, x8, scales, items, lanes_log2, *options.values())
        return x8, scales, options["NewResidual"] if has_norm else None

    @functools.cached_property
    def _quantizer_options(self) -> dict[str, Any]:
        rows = {"Rows": self.absent(torch.int32, 0), "has_rows": 0, "x_is_sorted": 0}
        return rows | {"is_for_experts": 0, "Zeroed": self.absent(torch.int32)} | self.no_norm()

    @functools.cached_property
    def _spread_threads(self) -> int:
        return Chip.of(self.device).sms * SPREAD_BLOCKS * THREADS


@functools.lru_cache(maxsize=1 << 14)
def _lanes_log2(items: int, columns: int, has_norm: bool) -> int:
    """Of a token's threads. Few tokens get more each, unless that would reorder a norm's sum."""
    vectors = 2 if has_norm else min(ceildiv(items * columns, 1 << 18), VECTORS[False])
    lanes = ceildiv(columns, ROW_ALIGNMENT * vectors)
    return (min(max(lanes, WARP), THREADS) - 1).bit_length()
