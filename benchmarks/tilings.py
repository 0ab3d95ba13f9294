"""Time every plan that a family's cost model weighs, and fit the model to the times.

    python benchmarks/tilings.py measure mma times.jsonl     # on the GPU; about a minute
    python benchmarks/tilings.py fit mma times.jsonl         # anywhere; needs scipy

`fit` prints the model's numbers, and how much slower its choices are than the best plan.
The families are hopper, fp8, mma, mma_fp8 and sm120.
"""

import dataclasses
import itertools
import json
import math
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import typer
from torch import Tensor

from nvfp4_linear.backends import Prepared, hopper, mma, sm120
from nvfp4_linear.backends.cuda.cost import Chip, CostModel, Rates
from nvfp4_linear.backends.cuda.experts.launch import checked_steps
from nvfp4_linear.backends.cuda.experts.plan import Load, likely_work
from nvfp4_linear.backends.cuda.family import Family
from nvfp4_linear.backends.cuda.launch import Launch, Routing
from nvfp4_linear.backends.cuda.schedule import Plan, Problem, Schedule
from nvfp4_linear.backends.cuda.selfcheck import checked_kernels
from nvfp4_linear.backends.reference import rounded_tokens, rounded_weight
from nvfp4_linear.quantize import quantize
from weight_tools.gpu.shapes import Shape, parse_shapes, parse_tokens
from weight_tools.gpu.timing import Replay, check, copies_needed

FAMILIES = {
    "hopper": hopper.A16,
    "fp8": hopper.FP8,
    "mma": mma.A16,
    "mma_fp8": mma.FP8,
    "sm120": sm120.FP4,
}
SHAPES = (
    "6144x4096,4096x4096,28672x4096,4096x14336,10240x8192,8192x8192,57344x8192,8192x28672,"
    "1344x5376,2048x2048,3072x1024,768x8192,14336x3072"
)
TOKENS = "1,12,16,32,48,64,90,128,176,256,384,512,1000,2048,4096"
EXPERTS, EXPERT_SHAPES, ROUTES = 128, "1536x2048,2048x768", (128, 1024, 3072, 8192, 16384, 65536)
NOISE = 0.01  # estimates this close are about as likely to be chosen
MAX_PRODUCTS = 5e11  # larger problems only repeat the same waves
HOPELESS = 1.3  # plans estimated at this many times the best are not timed

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


class Timing(NamedTuple):
    """One line of the file."""

    case: str  # the timings of a case compete with each other
    problem: Problem
    tiling: str
    schedule: Schedule
    chip: Chip
    more_bytes: float
    microseconds: float


@app.command()
def measure(name: str, output: Path, shapes: str = SHAPES, tokens: str = TOKENS) -> None:
    family, chip = FAMILIES[name], Chip.of(0)
    linears = (_time_linear(family, chip, s, parse_tokens(tokens)) for s in parse_shapes(shapes))
    experts = (_time_experts(family, chip, shape) for shape in parse_shapes(EXPERT_SHAPES))
    with output.open("w", buffering=1) as log:
        for timing in itertools.chain(*linears, *experts):
            print(json.dumps(timing), file=log)


def _multiply(
    family: Family, launch: Launch, weight: Prepared, rows: int, routing: Routing | None, x: Tensor
) -> Tensor:
    kernels, y = checked_kernels(family, 0, x.dtype), x.new_empty(len(x), rows)
    return kernels.multiply(launch, x, weight, None, y, routing=routing).y


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def _time_linear(
    family: Family, chip: Chip, shape: Shape, counts: Sequence[int]
) -> Iterator[Timing]:
    kernels, weight = checked_kernels(family, 0, torch.bfloat16), quantize(_random(*shape), "rtn")
    dense = rounded_weight(weight, family.activations).bfloat16()
    copies = [family.layout.prepare(weight) for _ in range(min(copies_needed(shape), 48))]
    for problem in (Problem(count, *shape) for count in counts):
        if math.prod(problem) > MAX_PRODUCTS:
            continue
        x = _random(problem.tokens, shape.columns)
        expected = (rounded_tokens(x, family.activations).bfloat16() @ dense.T).float()
        for plan in _hopeful_plans(family.costs, problem, chip):
            launch = kernels.launch(problem, plan)
            layers = [partial(_multiply, family, launch, c, shape.rows, None) for c in copies]
            check(layers[0](x), [expected], f"{plan} at {problem}")
            time = Replay(layers, x).microseconds()
            yield Timing(str(problem), problem, str(plan.tiling), plan.schedule, chip, 0, time)


def _time_experts(family: Family, chip: Chip, shape: Shape) -> Iterator[Timing]:
    """A block runs many small tiles in a row here, which no linear shows the cost of."""
    kernels, steps = checked_kernels(family, 0, torch.bfloat16), checked_steps(0, torch.bfloat16)
    weight = family.layout.prepare(quantize(_random(EXPERTS * shape.rows, shape.columns), "rtn"))
    heights = sorted({tiling.block_m for tiling in family.costs.tilings})
    for routes, height in itertools.product(ROUTES, heights):
        if not routes / EXPERTS / 3 <= height <= max(3 * routes / EXPERTS, 16):
            continue
        load, ids = (
            Load(routes, EXPERTS),
            torch.randint(EXPERTS, (routes, 1), generator=torch.manual_seed(0)),
        )
        rows, groups = steps.route(ids.int().cuda(), EXPERTS, height)
        routing, x = Routing(groups, rows=rows), _random((len(groups) - 1) * height, shape.columns)
        for tiling in (t for t in family.costs.tilings if height <= t.block_m <= 2 * height):
            problem, plan, _, more = likely_work(family.costs, chip, load, height, shape, tiling)
            fullest = problem._replace(tokens=load.most_tiles(height) * tiling.block_m)
            launch = kernels.launch(fullest, plan, tile_tokens=height)
            time = Replay(
                [partial(_multiply, family, launch, weight, shape.rows, routing)], x
            ).microseconds()
            yield Timing(f"{load} {shape}", problem, str(tiling), plan.schedule, chip, more, time)


def _hopeful_plans(model: CostModel, problem: Problem, chip: Chip) -> list[Plan]:
    """In random order, because the GPU slows as it warms."""
    estimates = {
        plan: model.nanoseconds(problem, plan, chip)
        for plan in model.candidate_plans(problem, chip.sms)
    }
    plans = [plan for plan, time in estimates.items() if time < HOPELESS * min(estimates.values())]
    random.Random(0).shuffle(plans)
    return plans


@app.command()
def fit(name: str, times: Path) -> None:
    """Times include a family's conversion of its operands, which the launch's rate takes up."""
    from scipy.optimize import least_squares
    from scipy.special import softmax

    present = FAMILIES[name].costs
    tilings = {str(tiling): tiling for tiling in present.tilings}
    cases: dict[str, list[tuple[Problem, Plan, Chip, float]]] = defaultdict(list)
    measured: dict[str, list[float]] = defaultdict(list)
    for case, problem, tiling, schedule, chip, more, time in map(json.loads, times.open()):
        if tiling in tilings:
            plan = Plan(tilings[tiling], Schedule(*schedule))
            cases[case].append((Problem(*problem), plan, Chip(*chip), more))
            measured[case].append(time * 1e3)

    def compare(logarithms: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The logarithms of each case's estimates, and of its times."""
        values = np.exp(logarithms).tolist()
        atoms = dict(zip(present.tilings, values, strict=False))
        model = dataclasses.replace(present, tilings=atoms, rates=Rates(*values[len(atoms) :]))
        for case, works in cases.items():
            yield np.log([model.nanoseconds(*work) for work in works]), np.log(measured[case])

    def residuals(logarithms: np.ndarray) -> np.ndarray:
        """Errors common to a case count for little, and the loss by its likely choice for much."""
        result = []
        for estimated, timed in compare(logarithms):
            errors, odds = estimated - timed, softmax(-estimated / NOISE)
            result += [*(errors - 0.7 * errors.mean()), 10 * odds @ (timed - timed.min())]
        return np.array(result)

    start = np.log([*present.tilings.values(), *present.rates])
    fitted = least_squares(residuals, start, loss="soft_l1", f_scale=0.1, max_nfev=25).x
    for key, value in zip([*tilings, *Rates._fields], np.exp(fitted), strict=True):
        print(f"{key:<20}{value:.3g}")
    for label, logarithms in (("present", start), ("fitted", fitted)):
        losses = [
            timed[estimated.argmin()] - timed.min() for estimated, timed in compare(logarithms)
        ]
        mean, worst = np.exp([np.mean(losses), max(losses)])
        print(f"{label} choices over the best: mean {mean:.3f}, worst {worst:.2f}")


if __name__ == "__main__":
    app()
