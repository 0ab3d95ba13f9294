"""Load a family's kernels, and have each prove itself on this GPU before it is used.

That first launch also makes the driver load the kernel, which must not happen in a request.
"""

import functools

import torch
from torch import Tensor

from nvfp4_linear.backends.cuda.family import Family
from nvfp4_linear.backends.cuda.launch import Kernels
from nvfp4_linear.backends.cuda.schedule import Plan, Problem, Schedule
from nvfp4_linear.backends.selfcheck import PLEASE_REPORT, Trial, launching
from nvfp4_linear.errors import KernelError

# Several tiles each way with ragged ends, and deep enough to go round any ring.
_PROBLEM = Problem(tokens=275, rows=328, columns=4104)
_EXPERT_ROWS = 128  # the first rows also serve as two experts


@functools.cache
def proven_kernels(family: Family, device_index: int, dtype: torch.dtype) -> Kernels:
    device = torch.device("cuda", device_index)
    with torch.cuda.device(device):
        kernels = Kernels(family, device, dtype)
        prove(kernels)
    return kernels


def prove(kernels: Kernels) -> None:
    """Raise `KernelError` unless every kernel is right for one matrix and for two experts."""
    trial = Trial.of(_PROBLEM, kernels.device, kernels.dtype, kernels.family.activations)
    packed = kernels.family.layout.pack(trial.weight)
    pair = kernels.family.layout.pack(trial.weight.rows(slice(2 * _EXPERT_ROWS)))
    for tiling, name in kernels.names.items():
        # Three workers cut two tiles between them, and take the others whole.
        steps = _PROBLEM.steps(tiling)
        plan = Plan(tiling, Schedule(3, shared_tiles=2, span=steps, share=(2 * steps + 2) // 3))
        trial.judge(name, _run(kernels, trial, _PROBLEM, plan, packed))
        if kernels.family.takes_experts:
            problem, plan = _PROBLEM._replace(rows=_EXPERT_ROWS), Plan(tiling, Schedule(3))
            tiles = problem.token_tiles(tiling)
            groups = torch.tensor([tiles] + [1] * tiles, dtype=torch.int32, device=kernels.device)
            second = trial._replace(expected=trial.expected[:, _EXPERT_ROWS : 2 * _EXPERT_ROWS])
            second.judge(name, _run(kernels, trial, problem, plan, pair, groups))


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
