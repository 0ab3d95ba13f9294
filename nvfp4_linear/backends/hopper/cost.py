"""Choose a tiling and a schedule by estimating how long each would take."""

import functools
from typing import NamedTuple

from nvfp4_linear.backends.hopper.layout import BRICK, BRICK_BYTES
from nvfp4_linear.backends.hopper.schedule import (
    Problem,
    Schedule,
    ceildiv,
    schedules,
    whole_tiles,
)
from nvfp4_linear.backends.hopper.tiling import Tiling

# Each tiling, with the nanoseconds that one SM takes for a brick when memory keeps up.
TILINGS = {
    Tiling(tokens=8, row_groups=1, k_groups=2, across=4, stages=7): 78,
    Tiling(tokens=16, row_groups=1, k_groups=2, across=4, stages=6): 80,
    Tiling(tokens=32, row_groups=1, k_groups=3, across=2, stages=5): 87,
    Tiling(tokens=32, row_groups=2, k_groups=1, across=4, stages=6): 87,
    Tiling(tokens=64, row_groups=1, k_groups=2, across=2, stages=4): 111,
    Tiling(tokens=64, row_groups=2, k_groups=1, across=2, stages=8): 105,
    Tiling(tokens=64, row_groups=4, k_groups=1, across=2, stages=5): 92,
    Tiling(tokens=96, row_groups=1, k_groups=2, across=1, stages=6): 149,
    Tiling(tokens=96, row_groups=2, k_groups=1, across=2, stages=6): 121,
    Tiling(tokens=96, row_groups=3, k_groups=1, across=2, stages=4): 113,
    Tiling(tokens=128, row_groups=1, k_groups=2, across=1, stages=4): 188,
    Tiling(tokens=128, row_groups=2, k_groups=1, across=2, stages=4): 143,
    Tiling(tokens=128, row_groups=3, k_groups=1, across=2, stages=3): 140,
    Tiling(tokens=192, row_groups=2, k_groups=1, across=1, stages=6): 207,
    Tiling(tokens=256, row_groups=2, k_groups=1, across=1, stages=4): 275,
}


class Rates(NamedTuple):
    """Nanoseconds, as fitted on an H100 by benchmarks/hopper_tilings.py."""

    launch: float = 1280
    piece: float = 1100  # to begin one and drain its last WGMMAs
    output: float = 0.045  # to round and stage one
    signal: float = 1500  # from one worker to another; the fit's 900 splits tiny layers too soon
    send: float = 0.045  # one sum
    collect: float = 0.05  # one sum
    byte: float = 2.6e-4  # from the GPU's memory, with all SMs reading
    throttle: float = 1.08  # times an SM's mean load: the clock drops when all are busy
    reread: float = 7e-5  # a byte that missed L2: memory's power comes out of the SMs' budget


class Plan(NamedTuple):
    tiling: Tiling
    schedule: Schedule


def choose_plan(problem: Problem, sms: int, l2_bytes: int, batch_invariant: bool) -> Plan:
    """The plan that should be fastest.

    A batch-invariant plan never splits K, so every output is summed in column order.
    """
    unit = 32 if problem.tokens > 256 else 8  # no tiling that is weighed tells closer counts apart
    rounded = problem._replace(tokens=ceildiv(problem.tokens, unit) * unit)
    return _choose_plan(rounded, sms, l2_bytes, batch_invariant)


@functools.lru_cache(maxsize=1 << 14)
def _choose_plan(problem: Problem, sms: int, l2_bytes: int, batch_invariant: bool) -> Plan:
    if batch_invariant:
        plans = [Plan(t, whole_tiles(problem, t, sms)) for t in TILINGS if t.k_groups == 1]
    else:
        plans = candidate_plans(problem, sms)
    estimate = functools.partial(nanoseconds, problem, sms=sms, l2_bytes=l2_bytes, rates=Rates())
    return min(plans, key=lambda plan: estimate(plan, brick=TILINGS[plan.tiling]))


def candidate_plans(problem: Problem, sms: int) -> list[Plan]:
    """Every schedule of the tilings that are neither far too wide nor far too narrow."""
    return [
        Plan(tiling, schedule)
        for tiling in TILINGS
        if min(problem.tokens // 4, 64) <= tiling.tokens <= max(problem.tokens * 2, 16)
        for schedule in schedules(problem, tiling, sms)
    ]


def nanoseconds(
    problem: Problem, plan: Plan, sms: int, l2_bytes: int, brick: float, rates: Rates
) -> float:
    """The slowest of the busiest worker, memory and the power limit, plus what none can hide."""
    tiling, (workers, shared_tiles, span, share) = plan
    tiles, steps = problem.tiles(tiling), problem.steps(tiling)
    step, sums = brick * tiling.row_groups * tiling.step_bricks, tiling.tokens * tiling.rows
    piece = rates.piece + rates.output * sums

    busiest = ceildiv(tiles - shared_tiles, workers) * (steps * step + piece)
    exchange, reread = 0.0, 0
    read = ceildiv(problem.rows, BRICK) * ceildiv(problem.columns, BRICK) * BRICK_BYTES
    if shared_tiles:
        in_step, lead = span % share == 0, (steps - span) * step
        pieces = share // span + (1 if in_step else 2)
        busiest += share * step + lead + pieces * piece
        on_the_way = rates.signal + rates.send * sums
        exchange = max(on_the_way - lead, 0) + (ceildiv(span, share) - 1) * rates.collect * sums
        if not in_step:
            reread = shared_tiles * steps * _bytes_missed(problem, tiling, l2_bytes)
    throttled = rates.throttle * tiles * steps * step / sms + reread * rates.reread
    return rates.launch + exchange + _smooth_max(busiest, (read + reread) * rates.byte, throttled)


def _bytes_missed(problem: Problem, tiling: Tiling, l2_bytes: int) -> int:
    """What a step reads from memory again when tiles do not pass the same columns together."""
    weights = tiling.stage_bytes(0)
    activations = tiling.stage_bytes(tiling.tokens) - weights
    x_stays_in_l2 = problem.tokens * problem.columns * 2 <= l2_bytes / 2
    return (problem.token_tiles(tiling) > 1) * weights + (not x_stays_in_l2) * activations


def _smooth_max(*times: float) -> float:
    """Limits that are close never overlap perfectly."""
    return sum(time**6 for time in times) ** (1 / 6)
