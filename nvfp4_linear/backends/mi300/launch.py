"""The compiled MI300 kernels of one GPU, dtype and setting, and how to call them."""

import functools
from typing import NamedTuple, Self

import torch
from torch import Tensor

from nvfp4_linear.backends.kernel_cache import KernelSpec, build_kernels
from nvfp4_linear.backends.mi300 import hip, layout
from nvfp4_linear.backends.mi300.compiler import kernel_spec
from nvfp4_linear.backends.mi300.tiling import QUAD, QUANTIZER, VECTOR_COLUMNS, Tiling, tilings_of
from nvfp4_linear.backends.selfcheck import Trial, judge, launching
from nvfp4_linear.weight import Prepared

_VECTOR_BYTES = 16
# M, N and K end inside a second tile of every tiling, and inside a wave's second K tile.
_TRIAL_SHAPE = (131, 148, 1224)


class Routing(NamedTuple):
    """Routes sorted by expert, and cut into tiles. Route r reads row r // `top` of X."""

    ids: Tensor  # int32 [routes], sorted. The kernel skips the tiles of absent experts
    order: Tensor  # int64 [routes]: the route that each of those belongs to
    starts: Tensor  # int64 [tiles + 1]: where each tile begins. Spare tiles are empty
    top: int
    weights: Tensor | None = None  # float32, by which each route's result is multiplied

    @classmethod
    def of(cls, ids: Tensor, experts: int, block_m: int) -> Self:
        """For ids [M, top]. No shape depends on their values, so a graph can capture it."""
        routes, top = ids.numel(), ids.shape[1]
        counting = torch.arange(routes + 1, device=ids.device)
        if len(ids) == 1:  # nothing to gain by sorting: each route is a tile
            return cls(ids.flatten().contiguous(), counting[:routes], counting, top)
        ids, order = ids.flatten().clamp(-1, experts).sort()
        ranks = counting[:routes] - torch.searchsorted(ids, ids)  # among their expert's routes
        tiles_begun = (ranks % block_m == 0).cumsum(dim=0)
        # Each id, the two that mean "absent" included, can leave one tile almost empty.
        tiles = (routes + min(routes, experts + 2) * (block_m - 1)) // block_m
        starts = torch.searchsorted(tiles_begun, counting[: tiles + 1], right=True)
        return cls(ids, order, starts, top)


def kernel_specs(arch: str, dtype: torch.dtype, activations: str) -> dict[str, KernelSpec]:
    names = [*map(str, tilings_of(activations)), *([] if activations == "a16" else [QUANTIZER])]
    return {name: kernel_spec(name, arch, dtype) for name in names}


class Kernels:
    """Every tiling of a setting, ready to run. Between them they serve any shape."""

    def __init__(self, device: torch.device, specs: dict[str, KernelSpec]) -> None:
        code_objects = build_kernels(list(specs.values()))
        with hip.stream_on(device):
            self._kernels = dict(zip(specs, map(hip.Kernel, code_objects), strict=True))
        self.compute_units = hip.compute_units(device)

    def multiply(
        self,
        tiling: Tiling,
        x: Tensor,
        prepared: Prepared,
        bias: Tensor | None,
        routing: Routing | None = None,
    ) -> Tensor:
        """Allocates from PyTorch and waits for nothing, so a graph can capture it.

        With a `routing`, the matrices are stacked, and the result has a row for each route. That
        of an absent expert is zeros.
        """
        atoms, exponents, scale = prepared
        rows, quads = exponents.shape[-1], -(-exponents.shape[-1] // QUAD)
        if routing is None:
            y, tiles = x.new_empty(len(x), quads * QUAD), tiling.tiles(len(x), rows)
        else:
            y = x.new_zeros(len(routing.ids), quads * QUAD)
            tiles = (len(routing.starts) - 1) * tiling.tiles(1, rows)
        ids, order, starts, top, weights = routing or (None, None, None, 0, None)
        if tiling.precision == "fp8":
            operand, token_scales = self.round_tokens(x)
        else:
            operand, token_scales = _padded(x, layout.BLOCK_K), None
        arguments: hip.Arguments = {
            "X": operand,
            "TokenScales": token_scales,
            "W": atoms,
            "Exponents": exponents,
            "Scale": scale,
            "Bias": None if bias is None else bias.to(x.dtype).contiguous(),
            "Y": y,
            "Ids": ids,
            "Order": order,
            "Starts": starts,
            "Weights": weights,
            "top": top,
            "has_bias": bias is not None,
            "has_weights": weights is not None,
            "experts": len(atoms) if routing else 1,
            "down": atoms.shape[-3],
            "k_tiles": atoms.shape[-2],
            "rows": rows,
            "scales": scale.shape[-1],
            "tokens": len(x),
            "routes": len(y),
            "tiles": tiles,
            "y_quads": quads,
        }
        with hip.stream_on(x.device) as stream:
            self._kernels[str(tiling)].launch(tiles, stream, arguments)
        return y.new_empty(len(y), rows).copy_(y[:, :rows]) if rows % QUAD else y

    def round_tokens(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """x [M, K] as bytes, padded with zeros to whole K tiles, and each token's scale."""
        x = _padded(x, VECTOR_COLUMNS)
        tokens, columns = x.shape
        values = x.new_empty(tokens, columns + -columns % layout.BLOCK_K, dtype=torch.uint8)
        scales = x.new_empty(tokens, dtype=torch.float32)
        arguments: hip.Arguments = {
            "X": x,
            "Values": values,
            "Scales": scales,
            "tokens": tokens,
            "x_vectors": columns // VECTOR_COLUMNS,
            "vectors": values.shape[1] // VECTOR_COLUMNS,
        }
        with hip.stream_on(x.device) as stream:
            self._kernels[QUANTIZER].launch(tokens, stream, arguments)
        return values, scales


def _padded(x: Tensor, multiple: int) -> Tensor:
    """`x`, or a copy of it: contiguous, aligned, and with zeros up to a `multiple` of columns."""
    tokens, columns = x.shape
    if columns % multiple == 0 and x.is_contiguous() and x.data_ptr() % _VECTOR_BYTES == 0:
        return x
    padded = x.new_zeros(tokens, columns + -columns % multiple)
    padded[:, :columns] = x
    return padded


@functools.cache
def kernels_for(device: torch.device, arch: str, dtype: torch.dtype, activations: str) -> Kernels:
    """They have passed their self-check, which also makes the driver load each."""
    specs = kernel_specs(arch, dtype, activations)
    kernels = Kernels(device, specs)
    for precision in dict.fromkeys(tiling.precision for tiling in tilings_of(activations)):
        trial = Trial.of(_TRIAL_SHAPE, device, dtype, precision)
        for tiling in tilings_of(precision):
            with launching(name := specs[str(tiling)].name):
                _check(kernels, tiling, name, trial)
    return kernels


def _check(kernels: Kernels, tiling: Tiling, name: str, trial: Trial) -> None:
    """As one matrix, and with its two halves as experts."""
    trial.judge(name, kernels.multiply(tiling, trial.x, layout.prepare(trial.weight), trial.bias))

    half = trial.weight.out_features // 2
    halves = (layout.prepare(trial.weight.rows(slice(at, at + half))) for at in (0, half))
    stacked = Prepared(*map(torch.stack, zip(*halves, strict=True)))
    ids = trial.x.new_tensor([[1, 0], [2, 1], [0, -1]] * 3, dtype=torch.int32)
    weights = (ids + 2).float()
    routing = Routing.of(ids, 2, tiling.block_m)._replace(weights=weights)
    y = kernels.multiply(tiling, trial.x[: len(ids)], stacked, trial.bias.view(2, half), routing)
    first, second = trial.expected[: len(ids), None].chunk(2, dim=2)
    expected = (ids == 0)[..., None] * first + (ids == 1)[..., None] * second
    judge(name, y, (expected * weights[..., None]).flatten(0, 1))
