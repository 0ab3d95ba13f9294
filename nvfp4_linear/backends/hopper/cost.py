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
    Tiling(8, 1, 2, 1, 4, 7): 70.0,
    Tiling(8, 1, 2, 1, 2, 8, 2): 75.0,
    Tiling(8, 1, 4, 1, 2, 7): 75.0,
    Tiling(16, 1, 2, 1, 4, 6): 72.0,
    Tiling(16, 1, 2, 1, 2, 6, 2): 78.0,
    Tiling(32, 1, 2, 1, 2, 4, 2): 90.0,
    Tiling(32, 1, 3, 1, 2, 5): 85.0,
    Tiling(32, 2, 1, 1, 4, 6): 85.0,
    Tiling(64, 1, 2, 1, 2, 4): 110.0,
    Tiling(64, 2, 1, 1, 2, 8): 105.0,
    Tiling(64, 4, 1, 1, 2, 5): 90.0,
    Tiling(96, 1, 2, 1, 1, 6): 145.0,
    Tiling(96, 2, 1, 1, 2, 6): 130.0,
    Tiling(96, 3, 1, 1, 2, 4): 125.0,
    Tiling(128, 1, 2, 1, 1, 4): 185.0,
    Tiling(128, 2, 1, 1, 2, 4): 160.0,
    Tiling(128, 3, 1, 1, 2, 3): 157.0,
    Tiling(192, 2, 1, 1, 1, 6): 235.0,
    Tiling(256, 2, 1, 1, 1, 4): 300.0,
}


class Rates(NamedTuple):
    """Nanoseconds, as fitted on an H100 by benchmarks/hopper_tilings.py."""

    launch: float = 1800.0
    piece: float = 300.0  # to begin one and drain its last WGMMAs
    output: float = 0.03  # to round and stage one
    signal: float = 900.0  # from a worker's last sum to its owner's first look
    send: float = 0.07  # one sum
    collect: float = 0.04  # one sum
    byte: float = 3.4e-4  # from the GPU's memory, with all SMs reading
    throttle: float = 0.95  # the time at full power draw, as a share of a worker's mean time


class Plan(NamedTuple):
    tiling: Tiling
    schedule: Schedule


def choose_plan(problem: Problem, sms: int, l2_bytes: int, batch_invariant: bool) -> Plan:
    """The plan that should be fastest.

    A batch-invariant plan never splits K, so every output is summed in column order.
    """
    rounded = problem._replace(tokens=ceildiv(problem.tokens, 8) * 8)  # has the same tiles
    return _choose_plan(rounded, sms, l2_bytes, batch_invariant)


@functools.lru_cache(maxsize=1 << 14)
def _choose_plan(problem: Problem, sms: int, l2_bytes: int, batch_invariant: bool) -> Plan:
    if batch_invariant:
        plans = [Plan(t, whole_tiles(problem, t, sms)) for t in TILINGS if t.k_groups == 1]
    else:
        plans = candidate_plans(problem, sms)
    rates = Rates()
    return min(
        plans, key=lambda p: nanoseconds(problem, p, sms, l2_bytes, TILINGS[p.tiling], rates)
    )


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
    step, sums = brick * tiling.row_bricks * tiling.step_bricks, tiling.tokens * tiling.rows
    piece = rates.piece + rates.output * sums

    busiest = ceildiv(tiles - shared_tiles, workers) * (steps * step + piece)
    exchange = 0.0
    read = ceildiv(problem.rows, BRICK) * ceildiv(problem.columns, BRICK) * BRICK_BYTES
    if shared_tiles:
        in_step, lead = span % share == 0, (steps - span) * step
        busiest += share * step + lead + (share // span + 2 - in_step) * piece
        on_the_way = rates.signal + rates.send * sums
        exchange = max(on_the_way - lead, 0) + (ceildiv(span, share) - 1) * rates.collect * sums
        if not in_step and problem.tokens * problem.columns * 2 > l2_bytes / 2:
            read += shared_tiles * steps * tiling.stage_bytes(tiling.tokens)  # nothing is reused
    throttled = rates.throttle * tiles * steps * step / sms
    return rates.launch + exchange + _smooth_max(busiest, read * rates.byte, throttled)


def _smooth_max(*times: float) -> float:
    """Limits that are close never overlap perfectly."""
    return sum(time**6 for time in times) ** (1 / 6)
