"""Load a family's kernels, and have each check itself on this GPU before it is used.

That first launch also makes the driver load the kernel, which must not happen in a request.
"""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from nvfp4_linear.backends.cuda.family import Family
from nvfp4_linear.backends.cuda.fp8 import QuantizingKernels
from nvfp4_linear.backends.cuda.launch import Kernels, Routing
from nvfp4_linear.backends.cuda.schedule import Plan, Problem, Schedule, ceildiv
from nvfp4_linear.backends.cuda.tiling import Tiling
from nvfp4_linear.backends.selfcheck import PLEASE_REPORT, Trial, judge, launching
from nvfp4_linear.errors import KernelError
from nvfp4_linear.fusion import UNFUSED, Fused, Fusion, Step, fused_linear, output_width
from nvfp4_linear.weight import Prepared

# Several tiles each way with ragged ends, and deep enough to go round any pipeline.
_PROBLEM = Problem(tokens=275, rows=336, columns=4104)
_EXPERT_ROWS = 128
_LATE_TOKENS = 150  # one token tile, and some of the other
# How far a fused step may move a token's result: a few roundings to bfloat16, or one to FP8.
_FUSED_ERROR = {"a16": 2.0**-6, "fp8": 2.0**-4}


@functools.cache
def checked_kernels(family: Family, device_index: int, dtype: torch.dtype) -> Kernels:
    """Raises `KernelError` unless every kernel is right."""
    device = torch.device("cuda", device_index)
    with torch.cuda.device(device):
        kernels = family.load(device, dtype)
        trial, layout = Trial.of(_PROBLEM, device, dtype, family.activations), family.layout
        plain, gated = layout.prepare(trial.weight), layout.prepare(trial.weight, gated=True)
        two_experts = layout.prepare(trial.weight.rows(slice(2 * _EXPERT_ROWS)))
        for tiling, name in kernels.names.items():
            run = functools.partial(_run, kernels, tiling, trial.bias)
            for prepared in plain, gated:
                trial.judge(name, run(prepared, trial.x).y)

            tiles = _PROBLEM.token_tiles(tiling)  # all of which go to the second expert
            groups = torch.tensor([tiles] + [1] * tiles, dtype=torch.int32, device=device)
            y = run(two_experts, trial.x, routing=Routing(groups)).y
            judge(name, y, trial.expected[:, _EXPERT_ROWS : 2 * _EXPERT_ROWS])

        for fusion in _fusions(trial):
            prepared = gated if Step.ACTIVATE in fusion.steps else plain
            if kernels.fuses(fusion, dtype, prepared, _PROBLEM.columns):
                _check_fusion(kernels, trial, prepared, fusion, _FUSED_ERROR[family.activations])
        if isinstance(kernels, QuantizingKernels) and kernels.on_hopper:
            check_quantizers(kernels, trial.x)
    return kernels


def check_quantizers(kernels: QuantizingKernels, x: Tensor) -> None:
    """A batch's size picks one of two forms, so the products above have proved only one."""
    for fusion in UNFUSED, _add_norm(x):
        with launching(name := "cuda_quantizer"):
            usual, spread = (kernels.quantize(x, fusion, is_spread=it) for it in (False, True))
            pairs = zip(usual, spread, strict=True)
            if any(a is not None and b is not None and not a.equal(b) for a, b in pairs):
                raise KernelError(
                    f"The kernel {name} failed its self-check: small and large batches are "
                    f"rounded differently. {PLEASE_REPORT}"
                )


def _add_norm(x: Tensor) -> Fusion:
    return Fusion(Step.ADD_NORM, x.flip(0), x[0] + 2, eps=0.25)


def _fusions(trial: Trial) -> Iterator[Fusion]:
    y = trial.expected.to(trial.x.dtype)
    yield _add_norm(trial.x)
    yield Fusion(Step.NORMALIZE, squares=(y[:, :65].float() * 3).square(), eps=0.25)
    yield Fusion(Step.ADD, y.flip(0), y[0])
    yield Fusion(Step.ACTIVATE)


def _check_fusion(
    kernels: Kernels, trial: Trial, prepared: Prepared, fusion: Fusion, error: float
) -> None:
    """Against the steps in PyTorch, around a multiply that has passed already."""
    x = trial.x
    first = functools.partial(_run, kernels, next(iter(kernels.names)), trial.bias, prepared)
    expected = fused_linear(lambda rows: first(rows.to(x.dtype)).y, x, fusion)
    for tiling, name in kernels.names.items():
        results = _run(kernels, tiling, trial.bias, prepared, x, fusion)
        for found, wanted in zip(results, expected, strict=True):
            if found is None or wanted is None:
                continue
            wrong = (found.float() - wanted).norm(dim=1) / wanted.float().norm(dim=1)
            if not wrong.max() <= error:
                raise KernelError(
                    f"The kernel {name} failed its self-check: with {fusion.steps.name} fused in, "
                    f"a token is off by {float(wrong.max()):.1%}. {PLEASE_REPORT}"
                )


def _run(
    kernels: Kernels,
    tiling: Tiling,
    bias: Tensor,
    prepared: Prepared,
    x: Tensor,
    fusion: Fusion = UNFUSED,
    routing: Routing | None = None,
) -> Fused:
    """Three workers take whole tiles. For one matrix, they first cut two between them."""
    name, k_tiles = kernels.names[tiling], _PROBLEM.k_tiles(tiling)
    problem, schedule = _PROBLEM, Schedule(3, 2, k_tiles, ceildiv(2 * k_tiles, 3))
    if routing:
        problem, schedule = _PROBLEM._replace(rows=_EXPERT_ROWS), Schedule(3)
    y = x.new_full((problem.tokens, output_width(problem.rows, fusion.steps)), torch.nan)
    stalled = y.new_zeros(2, dtype=torch.int32)
    with launching(name):
        launch = kernels.launch(problem, Plan(tiling, schedule), stalled)
        launch = launch._replace(late_tokens=_LATE_TOKENS * tiling.rounds_tokens)
        results = kernels.multiply(launch, x, prepared, bias, y, fusion, routing)
        if stalled[0].item():
            raise KernelError(f"The kernel {name} deadlocked in its self-check. {PLEASE_REPORT}")
    return results
