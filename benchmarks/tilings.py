"""Time every plan that a family's cost model weighs, and fit the model to the times.

    python benchmarks/tilings.py measure mma times.jsonl     # on the GPU; about a minute
    python benchmarks/tilings.py fit mma times.jsonl         # anywhere; needs scipy

`fit` prints the model's numbers, and how much slower its choices are than the best plan.
The families are hopper, fp8, mma and sm120.
"""

import dataclasses
import functools
import json
import math
import random
import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import torch
import typer
from torch import Tensor

from nvfp4_linear.backends import Prepared, hopper, mma, sm120
from nvfp4_linear.backends.cuda.cost import Chip, CostModel, Rates
from nvfp4_linear.backends.cuda.launch import Launch
from nvfp4_linear.backends.cuda.schedule import Plan, Problem, Schedule
from nvfp4_linear.backends.cuda.selfcheck import checked_kernels
from nvfp4_linear.backends.reference import rounded_tokens, rounded_weight
from nvfp4_linear.quantize import quantize
from weight_tools.gpu.shapes import parse_shapes, parse_tokens
from weight_tools.gpu.timing import Replay, check, copies_needed

FAMILIES = {"hopper": hopper.A16, "fp8": hopper.FP8, "mma": mma.A16, "sm120": sm120.FP4}
SHAPES = (
    "6144x4096,4096x4096,28672x4096,4096x14336,10240x8192,8192x8192,57344x8192,8192x28672,"
    "1344x5376,2048x2048,3072x1024,768x8192,14336x3072"
)
TOKENS = "1,12,16,32,48,64,90,128,176,256,384,512,1000,2048,4096"
MAX_PRODUCTS = 5e11  # larger problems only repeat the same waves
HOPELESS = 1.3  # plans estimated at this many times the best are not timed

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
def measure(name: str, output: Path, shapes: str = SHAPES, tokens: str = TOKENS) -> None:
    family, chip = FAMILIES[name], Chip.of(0)
    kernels = checked_kernels(family, 0, torch.bfloat16)

    def call(launch: Launch, weight: Prepared, rows: int, x: Tensor) -> Tensor:
        y = x.new_empty(len(x), rows)
        kernels.multiply(launch, x, weight, None, y)
        return y

    with output.open("w", buffering=1) as log:
        for shape in parse_shapes(shapes):
            weight = quantize(torch.randn(shape, device="cuda", dtype=torch.bfloat16), "rtn")
            dense = rounded_weight(weight, family.activations).bfloat16()
            copies = [family.layout.prepare(weight) for _ in range(min(copies_needed(shape), 48))]
            for problem in (Problem(count, *shape) for count in parse_tokens(tokens)):
                if math.prod(problem) > MAX_PRODUCTS:
                    continue
                x = torch.randn(problem.tokens, shape.columns, device="cuda", dtype=torch.bfloat16)
                expected = (rounded_tokens(x, family.activations).bfloat16() @ dense.T).float()
                for plan in _hopeful_plans(family.costs, problem, chip):
                    launch = kernels.launch(problem, plan)
                    layers = [functools.partial(call, launch, c, shape.rows) for c in copies]
                    check(layers[0](x), [expected], f"{plan} at {problem}")
                    time = Replay(layers, x).microseconds()
                    row = [problem, chip, str(plan.tiling), plan.schedule, time]
                    print(json.dumps(row), file=log)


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

    present = FAMILIES[name].costs
    tilings = {str(tiling): tiling for tiling in present.tilings}
    cells: dict[tuple[Problem, Chip], dict[Plan, float]] = defaultdict(dict)
    for problem, chip, key, schedule, time in map(json.loads, times.open()):
        if key in tilings:
            cells[Problem(*problem), Chip(*chip)][Plan(tilings[key], Schedule(*schedule))] = time

    def estimates(logarithms: Sequence[float]) -> list[dict[Plan, float]]:
        values = [math.exp(value) for value in logarithms]
        atoms = dict(zip(present.tilings, values, strict=False))
        model = dataclasses.replace(present, tilings=atoms, rates=Rates(*values[len(atoms) :]))
        return [
            {p: model.nanoseconds(problem, p, chip) / 1e3 for p in measured}
            for (problem, chip), measured in cells.items()
        ]

    def residuals(logarithms: Sequence[float]) -> list[float]:
        """What a cell's plans have in common cannot change the choice, so it counts for little."""
        result: list[float] = []
        for measured, estimated in zip(cells.values(), estimates(logarithms), strict=True):
            errors = [math.log(estimated[plan] / time) for plan, time in measured.items()]
            common = statistics.fmean(errors)
            result += (error - 0.7 * common for error in errors)
        return result

    start = [math.log(value) for value in (*present.tilings.values(), *present.rates)]
    fitted = least_squares(residuals, start, loss="soft_l1", f_scale=0.03, max_nfev=20).x
    for key, value in zip([*tilings, *Rates._fields], fitted, strict=True):
        print(f"{key:<20}{math.exp(value):.3g}")
    for label, logarithms in (("present", start), ("fitted", fitted)):
        regrets = [
            measured[min(estimated, key=estimated.__getitem__)] / min(measured.values())
            for measured, estimated in zip(cells.values(), estimates(logarithms), strict=True)
        ]
        mean = statistics.geometric_mean(regrets)
        print(f"{label} choices over the best: mean {mean:.3f}, worst {max(regrets):.2f}")


if __name__ == "__main__":
    app()
