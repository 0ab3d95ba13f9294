"""Load a family's kernels, and have each prove itself on this GPU before it is used.

That first launch also makes the driver load the kernel, which must not happen in a request.
"""

import functools

import torch
from torch import Tensor

from nvfp4_linear.backends.cuda.family import Family
from nvfp4_linear.backends.cuda.launch import Kernels
from nvfp4_linear.backends.cuda.schedule import Plan, Problem, Schedule, ceildiv
from nvfp4_linear.backends.selfcheck import PLEASE_REPORT, Trial, judge, launching
from nvfp4_linear.errors import KernelError

# Several tiles each way with ragged ends, and deep enough to go round any ring.
_PROBLEM = Problem(tokens=275, rows=328, columns=4104)
_EXPERT_ROWS = 128


@functools.cache
def proven_kernels(family: Family, device_index: int, dtype: torch.dtype) -> Kernels:
    """Raises `KernelError` unless every kernel is right."""
    device = torch.device("cuda", device_index)
    with torch.cuda.device(device):
        kernels = Kernels(family, device, dtype)
        for problem in (_PROBLEM, *family.more_trials):
            trial = Trial.of(problem, device, dtype, family.activations)
            _prove_for_one_matrix(kernels, trial, problem)
            if family.takes_experts:
                _prove_for_experts(kernels, trial, problem._replace(rows=_EXPERT_ROWS))
    return kernels


def _prove_for_one_matrix(kernels: Kernels, trial: Trial, problem: Problem) -> None:
    """Three workers cut two tiles between them, and take the others whole."""
    packed = kernels.family.layout.pack(trial.weight)
    for tiling, name in kernels.names.items():
        steps = problem.steps(tiling)
        plan = Plan(tiling, Schedule(3, shared_tiles=2, span=steps, share=ceildiv(2 * steps, 3)))
        trial.judge(name, _run(kernels, trial, problem, plan, packed))


def _prove_for_experts(kernels: Kernels, trial: Trial, problem: Problem) -> None:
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
