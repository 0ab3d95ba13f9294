"""A family's compiled kernels on one GPU: how to call them, and their self-check.

That first launch also makes the driver load each kernel, which must not happen in a request.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nvfp4_linear.backends.chips import architecture
from nvfp4_linear.backends.cuda.family import Family, allocate
from nvfp4_linear.backends.cuda.schedule import Plan, Problem, Schedule, ceildiv
from nvfp4_linear.backends.kernel_cache import load_kernels
from nvfp4_linear.backends.selfcheck import PLEASE_REPORT, Trial, judge, launching
from nvfp4_linear.errors import KernelError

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
        self.convert = family.quantizer and functools.partial(family.quantizer.run, loaded[-1])
        self._no_bias, self._no_ints = self._nothing(dtype), self._nothing(torch.int32)
        self._no_partials = {t: self._nothing(torch.float32, *t.partials_shape) for t in tilings}

    def launch(
        self, problem: Problem, plan: Plan, stalled: Tensor | None = None, tile_tokens: int = 0
    ) -> Launch:
        """All that can be worked out before a call is, since a small kernel runs in 3 µs.

        With `stalled`, two int32s, a wait that would never end sets the first and gives up.
        Experts say how many `tile_tokens` their rows are padded to.
        """
        tiling, (workers, split_tiles, span, share) = plan
        kernel, convert = self._kernels[tiling], self.convert
        no_bias, no_groups, no_partials = self._no_bias, self._no_ints, self._no_partials[tiling]
        watchdog = self._no_ints if stalled is None else stalled
        last = (
            watchdog,
            tile_tokens or problem.tile_tokens(tiling),
            workers,
            split_tiles,
            span,
            share,
        )
        warps, words = tiling.partials_shape
        partials_layout = (workers, warps, words), (warps * words, words, 1), torch.float32

        def run(
            x: Tensor,
            w: Tensor,
            scale: Tensor,
            bias: Tensor | None,
            y: Tensor,
            groups: Any = no_groups,
        ) -> None:
            operands = convert(x, w) if convert else (x, w)
            # Each call has its own workspace, so that streams and graphs never clash.
            partials = allocate(*partials_layout) if split_tiles else no_partials
            kernel(*operands, scale, no_bias if bias is None else bias, y, groups, partials, *last)

        return run

    def _nothing(self, dtype: torch.dtype, *shape: int) -> Any:
        """An empty tensor, already in the form that a kernel's arguments are converted to."""
        from tvm_ffi import from_dlpack

        return from_dlpack(torch.empty((0, *shape), dtype=dtype, device=self.device))


# Several tiles each way with ragged ends, and deep enough to go round any pipeline.
_PROBLEM = Problem(tokens=275, rows=328, columns=4104)
_EXPERT_ROWS = 128


@functools.cache
def checked_kernels(family: Family, device_index: int, dtype: torch.dtype) -> Kernels:
    """Raises `KernelError` unless every kernel is right."""
    device = torch.device("cuda", device_index)
    with torch.cuda.device(device):
        kernels = Kernels(family, device, dtype)
        for problem in (_PROBLEM, *family.more_trials):
            trial = Trial.of(problem, device, dtype, family.activations)
            _check_for_one_matrix(kernels, trial, problem)
            if family.takes_experts:
                _check_for_experts(kernels, trial, problem._replace(rows=_EXPERT_ROWS))
    return kernels


def _check_for_one_matrix(kernels: Kernels, trial: Trial, problem: Problem) -> None:
    """Three workers cut two tiles between them, and take the others whole."""
    packed = kernels.family.layout.pack(trial.weight)
    for tiling, name in kernels.names.items():
        k_tiles = problem.k_tiles(tiling)
        plan = Plan(tiling, Schedule(3, split_tiles=2, span=k_tiles, share=ceildiv(2 * k_tiles, 3)))
        trial.judge(name, _run(kernels, trial, problem, plan, packed))


def _check_for_experts(kernels: Kernels, trial: Trial, problem: Problem) -> None:
    """The matrix's first rows serve as two experts, and every tile goes to the second."""
    pair = kernels.family.layout.pack(trial.weight.rows(slice(2 * problem.rows)))
    for tiling, name in kernels.names.items():
        tiles = problem.token_tiles(tiling)
        groups = torch.tensor([tiles] + [1] * tiles, dtype=torch.int32, device=kernels.device)
        y = _run(kernels, trial, problem, Plan(tiling, Schedule(3)), pair, groups)
        judge(name, y, trial.expected[:, problem.rows : 2 * problem.rows])


def _run(
    kernels: Kernels, trial: Trial, problem: Problem, plan: Plan, packed: Tensor, *groups: Tensor
) -> Tensor:
    name = kernels.names[plan.tiling]
    y = trial.x.new_full((problem.tokens, problem.rows), torch.nan)
    stalled = y.new_zeros(2, dtype=torch.int32)
    with launching(name):
        launch = kernels.launch(problem, plan, stalled)
        launch(trial.x, packed, trial.weight.global_scale, trial.bias, y, *groups)
        if stalled[0].item():
            raise KernelError(f"The kernel {name} deadlocked in its self-check. {PLEASE_REPORT}")
    return y
