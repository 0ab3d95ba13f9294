"""A family's compiled kernels on one GPU, and how to call them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nvfp4_linear.backends.chips import architecture
from nvfp4_linear.backends.cuda.family import Family, allocate
from nvfp4_linear.backends.cuda.schedule import Plan, Problem
from nvfp4_linear.backends.kernel_cache import load_kernels

# Runs a kernel on the current device and stream: (x, W, global scale, bias, y[, groups]).
Launch = Callable[..., None]


class Kernels:
    """Every tiling, ready to run. Between them they serve any shape and any number of tokens."""

    def __init__(self, family: Family, device: torch.device, dtype: torch.dtype) -> None:
        self.family, self.device, self.dtype = family, device, dtype
        specs = family.specs(architecture(device), dtype)
        loaded, tilings = load_kernels(specs), family.costs.tilings
        self.names = dict(zip(tilings, (spec.name for spec in specs), strict=False))
        self._kernels = dict(zip(tilings, loaded, strict=False))
        self.convert = family.converter and functools.partial(family.converter.run, loaded[-1])
        self._no_bias, self._no_ints = self._nothing(dtype), self._nothing(torch.int32)
        self._no_slots = {t: self._nothing(torch.float32, *t.slot_shape) for t in tilings}

    def launch(
        self, problem: Problem, plan: Plan, stalled: Tensor | None = None, tile_tokens: int = 0
    ) -> Launch:
        """All that can be worked out before a call is, since a small kernel runs in 3 µs.

        With `stalled`, two int32s, a wait that would never end sets the first and gives up.
        Experts say how many `tile_tokens` their rows are padded to.
        """
        tiling, (workers, shared_tiles, span, share) = plan
        kernel, convert = self._kernels[tiling], self.convert
        no_bias, no_groups, no_slots = self._no_bias, self._no_ints, self._no_slots[tiling]
        watchdog = self._no_ints if stalled is None else stalled
        last = (
            watchdog,
            tile_tokens or problem.tile_tokens(tiling),
            workers,
            shared_tiles,
            span,
            share,
        )
        warps, words = tiling.slot_shape
        slots_layout = (workers, warps, words), (warps * words, words, 1), torch.float32

        def run(
            x: Tensor,
            w: Tensor,
            scale: Tensor,
            bias: Tensor | None,
            y: Tensor,
            groups: Any = no_groups,
        ) -> None:
            operands = convert(x, w) if convert else (x, w)
            # Each call has its own slots, so that streams and graphs never clash.
            slots = allocate(*slots_layout) if shared_tiles else no_slots
            kernel(*operands, scale, no_bias if bias is None else bias, y, groups, slots, *last)

        return run

    def _nothing(self, dtype: torch.dtype, *shape: int) -> Any:
        """An empty tensor, already in the form that a kernel's arguments are converted to."""
        from tvm_ffi import from_dlpack

        return from_dlpack(torch.empty((0, *shape), dtype=dtype, device=self.device))
