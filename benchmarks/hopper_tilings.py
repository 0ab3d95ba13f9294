"""Time every plan that the Hopper cost model weighs, and fit the model to the times.

    python benchmarks/hopper_tilings.py measure times.jsonl     # on the GPU; about a minute
    python benchmarks/hopper_tilings.py fit times.jsonl         # anywhere; needs scipy

`fit` prints the numbers for hopper/cost.py, and how much slower its choices are than the best plan.
"""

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

from nvfp4_linear.backends.hopper import layout
from nvfp4_linear.backends.hopper.cost import TILINGS, Plan, Rates, candidate_plans, nanoseconds
from nvfp4_linear.backends.hopper.launch import Launch, kernels_for
from nvfp4_linear.backends.hopper.schedule import Problem, Schedule
from nvfp4_linear.quantize import quantize
from weight_tools.benchmark.measure import check
from weight_tools.benchmark.shapes import parse_shapes, parse_tokens
from weight_tools.benchmark.timing import Replay, copies_needed

SHAPES = (
    "6144x4096,4096x4096,28672x4096,4096x14336,10240x8192,8192x8192,57344x8192,8192x28672,"
    "1344x5376,2048x2048,3072x1024,768x8192,14336x3072"
)
TOKENS = "1,12,16,32,48,64,90,128,176,256,384,512,1000,2048,4096"
MAX_PRODUCTS = 2.5e11  # larger problems only repeat the same waves
HOPELESS = 1.3  # plans estimated at this many times the best are not timed

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
def measure(output: Path, shapes: str = SHAPES, tokens: str = TOKENS) -> None:
    kernels = kernels_for(0, torch.bfloat16)
    device = kernels.sms, kernels.l2_bytes

    def call(launch: Launch, bricks: Tensor, scale: Tensor, rows: int, x: Tensor) -> Tensor:
        y = x.new_empty(len(x), rows)
        launch(x, bricks, scale, None, y)
        return y

    with output.open("w", buffering=1) as log:
        for shape in parse_shapes(shapes):
            weight = quantize(torch.randn(shape, device="cuda", dtype=torch.bfloat16), "rtn")
            dense, bricks = weight.dequantize().bfloat16(), layout.pack(weight)
            scale = weight.global_scale.reshape(1)
            copies = [bricks.clone() for _ in range(min(copies_needed(shape), 48))]
            for problem in (Problem(count, *shape) for count in parse_tokens(tokens)):
                if math.prod(problem) > MAX_PRODUCTS:
                    continue
                x = torch.randn(problem.tokens, shape.columns, device="cuda", dtype=torch.bfloat16)
                expected = (x @ dense.T).float()
                for plan in _hopeful_plans(problem, *device):
                    launch = kernels.launch(problem, plan)
                    layers = [functools.partial(call, launch, c, scale, shape.rows) for c in copies]
                    check(layers[0](x), expected, f"{plan} at {problem}")
                    time = Replay(layers, x).microseconds()
                    row = [problem, device, str(plan.tiling), plan.schedule, time]
                    print(json.dumps(row), file=log)


def _hopeful_plans(problem: Problem, sms: int, l2_bytes: int) -> list[Plan]:
    """In random order, because the GPU slows as it warms."""
    estimates = {
        plan: nanoseconds(problem, plan, sms, l2_bytes, TILINGS[plan.tiling], Rates())
        for plan in candidate_plans(problem, sms)
    }
    plans = [plan for plan, time in estimates.items() if time < HOPELESS * min(estimates.values())]
    random.Random(0).shuffle(plans)
    return plans


@app.command()
def fit(times: Path) -> None:
    from scipy.optimize import least_squares

    tilings = {str(tiling): tiling for tiling in TILINGS}
    cells: dict[tuple[Problem, int, int], dict[Plan, float]] = defaultdict(dict)
    for problem, (sms, l2_bytes), name, schedule, time in map(json.loads, times.open()):
        if name in tilings:
            cells[Problem(*problem), sms, l2_bytes][Plan(tilings[name], Schedule(*schedule))] = time

    def estimates(logarithms: Sequence[float]) -> list[dict[Plan, float]]:
        values = [math.exp(value) for value in logarithms]
        bricks, rates = dict(zip(TILINGS, values, strict=False)), Rates(*values[len(TILINGS) :])
        return [
            {p: nanoseconds(problem, p, sms, l2, bricks[p.tiling], rates) / 1e3 for p in measured}
            for (problem, sms, l2), measured in cells.items()
        ]

    def residuals(logarithms: Sequence[float]) -> list[float]:
        """What a cell's plans have in common cannot change the choice, so it counts for little."""
        result: list[float] = []
        for measured, estimated in zip(cells.values(), estimates(logarithms), strict=True):
            errors = [math.log(estimated[plan] / time) for plan, time in measured.items()]
            common = statistics.fmean(errors)
            result += (error - 0.7 * common for error in errors)
        return result

    start = [math.log(value) for value in (*TILINGS.values(), *Rates())]
    fitted = least_squares(residuals, start, loss="soft_l1", f_scale=0.03, max_nfev=20).x
    for name, value in zip([*tilings, *Rates._fields], fitted, strict=True):
        print(f"{name:<20}{math.exp(value):.3g}")
    for label, logarithms in (("present", start), ("fitted", fitted)):
        regrets = [
            measured[min(estimated, key=estimated.__getitem__)] / min(measured.values())
            for measured, estimated in zip(cells.values(), estimates(logarithms), strict=True)
        ]
        mean = statistics.geometric_mean(regrets)
        print(f"{label} choices over the best: mean {mean:.3f}, worst {max(regrets):.2f}")


if __name__ == "__main__":
    app()
