"""The compiled Hopper kernels of one GPU and dtype, and how to call them."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nvfp4_linear.backends.hopper.cost import TILINGS, Plan, choose_plan
from nvfp4_linear.backends.hopper.layout import bricks_shape
from nvfp4_linear.backends.hopper.schedule import Problem, Schedule
from nvfp4_linear.backends.hopper.tiling import ROW_ALIGNMENT, Tiling
from nvfp4_linear.backends.kernel_cache import KernelSpec, load_kernels


def kernel_spec(tiling: Tiling, dtype: torch.dtype) -> KernelSpec:
    name = str(dtype).removeprefix("torch.")

    def compile() -> Any:
        from nvfp4_linear.backends.hopper import kernel  # imports TileLang

        return kernel.compile_for_hopper(kernel.program(tiling, name))

    return KernelSpec(f"hopper_{name}_{tiling}", Path(__file__).parent, compile)


class Launch(NamedTuple):
    """All that a call needs beside its tensors, worked out once for each problem."""

    kernel: Callable[..., None]
    scalars: tuple[int, ...]
    slots_shape: tuple[int, ...]
    no_slots: Tensor | None  # stands in when no tile is shared

    def __call__(self, x: Tensor, bricks: Tensor, scale: Tensor, bias: Tensor, y: Tensor) -> None:
        # Each call has its own slots, from torch's allocator, so streams and graphs never clash.
        slots = scale.new_empty(self.slots_shape) if self.no_slots is None else self.no_slots
        self.kernel(x, bricks, scale, bias, y, slots, *self.scalars)


class Kernels:
    """Every tiling, ready to run. Between them they serve any shape and any number of tokens."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        properties = torch.cuda.get_device_properties(device)
        self.sms, self.l2_bytes = properties.multi_processor_count, properties.L2_cache_size
        self.no_bias = torch.empty(0, dtype=dtype, device=device)
        loaded = load_kernels([kernel_spec(tiling, dtype) for tiling in TILINGS])
        self._kernels = dict(zip(TILINGS, loaded, strict=True))
        self._no_slots = {
            tiling: torch.empty(0, *tiling.slot_shape, dtype=torch.float32, device=device)
            for tiling in TILINGS
        }
        self._run_each_once()

    def best_launch(self, problem: Problem, batch_invariant: bool) -> Launch:
        return self.launch(problem, choose_plan(problem, self.sms, self.l2_bytes, batch_invariant))

    def launch(self, problem: Problem, plan: Plan) -> Launch:
        tiling, schedule = plan
        return Launch(
            self._kernels[tiling],
            (problem.tile_tokens(tiling), *schedule),
            (schedule.workers, *tiling.slot_shape),
            None if schedule.shared_tiles else self._no_slots[tiling],
        )

    def _run_each_once(self) -> None:
        """The driver loads a kernel at its first launch, which must not be in a request."""
        problem = Problem(1, ROW_ALIGNMENT, ROW_ALIGNMENT)
        zeros = self.no_bias.new_zeros
        x, y = zeros(1, problem.columns), zeros(1, problem.rows)
        bricks = zeros(bricks_shape(problem.rows, problem.columns), dtype=torch.int32)
        scale = zeros(1, dtype=torch.float32)
        with torch.cuda.device(x.device):
            for tiling in TILINGS:
                launch = self.launch(problem, Plan(tiling, Schedule(workers=1)))
                launch(x, bricks, scale, self.no_bias, y)


@functools.cache
def kernels_for(device_index: int, dtype: torch.dtype) -> Kernels:
    return Kernels(torch.device("cuda", device_index), dtype)
