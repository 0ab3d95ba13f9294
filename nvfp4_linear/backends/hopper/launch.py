"""The compiled Hopper kernels of one GPU and dtype, and how to call them."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nvfp4_linear.backends.hopper.cost import TILINGS, Plan, choose_plan
from nvfp4_linear.backends.hopper.layout import bricks_shape
from nvfp4_linear.backends.hopper.schedule import Problem, Schedule
from nvfp4_linear.backends.hopper.tiling import ROW_ALIGNMENT, Tiling
from nvfp4_linear.backends.kernel_cache import KernelSpec, load_kernels

# Runs a kernel on the current device and stream: (x, bricks, global scale, bias, y).
Launch = Callable[[Tensor, Tensor, Tensor, Tensor | None, Tensor], None]

# torch.empty_strided on the current GPU, without the dispatcher, as torch.compile's code calls it.
allocate = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


def kernel_spec(tiling: Tiling, dtype: torch.dtype) -> KernelSpec:
    name = str(dtype).removeprefix("torch.")

    def compile() -> Any:
        from nvfp4_linear.backends.hopper import kernel  # imports TileLang

        return kernel.compile_for_hopper(kernel.program(tiling, name))

    return KernelSpec(f"hopper_{name}_{tiling}", Path(__file__).parent, compile)


class Kernels:
    """Every tiling, ready to run. Between them they serve any shape and any number of tokens."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        properties = torch.cuda.get_device_properties(device)
        self.sms, self.l2_bytes = properties.multi_processor_count, properties.L2_cache_size
        loaded = load_kernels([kernel_spec(tiling, dtype) for tiling in TILINGS])
        self._kernels = dict(zip(TILINGS, loaded, strict=True))
        self._no_bias = _placeholder((0,), dtype, device)
        self._no_slots = {
            t: _placeholder((0, *t.slot_shape), torch.float32, device) for t in TILINGS
        }
        with torch.cuda.device(device):
            self._run_each_once(dtype)

    def best_launch(self, problem: Problem, batch_invariant: bool) -> Launch:
        return self.launch(problem, choose_plan(problem, self.sms, self.l2_bytes, batch_invariant))

    def launch(self, problem: Problem, plan: Plan) -> Launch:
        """All that can be worked out before a call is, since a small kernel runs in 3 µs."""
        tiling, (workers, shared_tiles, span, share) = plan
        kernel, no_bias, no_slots = self._kernels[tiling], self._no_bias, self._no_slots[tiling]
        scalars = problem.tile_tokens(tiling), workers, shared_tiles, span, share
        warps, words = tiling.slot_shape
        slots_layout = (workers, warps, words), (warps * words, words, 1), torch.float32

        def run(x: Tensor, bricks: Tensor, scale: Tensor, bias: Tensor | None, y: Tensor) -> None:
            # Each call has its own slots, so that streams and graphs never clash.
            slots = allocate(*slots_layout) if shared_tiles else no_slots
            kernel(x, bricks, scale, no_bias if bias is None else bias, y, slots, *scalars)

        return run

    def _run_each_once(self, dtype: torch.dtype) -> None:
        """The driver loads a kernel at its first launch, which must not be in a request."""
        problem = Problem(1, ROW_ALIGNMENT, ROW_ALIGNMENT)
        x, y = torch.zeros(2, 1, ROW_ALIGNMENT, dtype=dtype, device="cuda")
        bricks = x.new_zeros(bricks_shape(problem.rows, problem.columns), dtype=torch.int32)
        scale = x.new_ones(1, dtype=torch.float32)
        for tiling in TILINGS:
            self.launch(problem, Plan(tiling, Schedule(workers=1)))(x, bricks, scale, None, y)


def _placeholder(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Any:
    """An empty tensor, already in the form that a kernel's arguments are converted to."""
    from tvm_ffi import from_dlpack

    return from_dlpack(torch.empty(shape, dtype=dtype, device=device))


@functools.cache
def kernels_for(device_index: int, dtype: torch.dtype) -> Kernels:
    return Kernels(torch.device("cuda", device_index), dtype)
