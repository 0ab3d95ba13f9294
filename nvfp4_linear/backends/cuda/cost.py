"""Choose a tiling and a schedule by estimating how long each would take."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import torch

from nvfp4_linear.backends.cuda.schedule import Plan, Problem, ceildiv, schedules, whole_tiles
from nvfp4_linear.backends.cuda.tiling import Tiling

ATOM_WEIGHTS = 64 * 64
_WIDE = 64  # tokens of the narrowest tile that is weighed for a batch of four times as many
_SHARED_LPDDR = 273  # GB/s of DGX Spark and Thor, whose clock is not counted as the others' is


class Chip(NamedTuple):
    sms: int
    l2_bytes: int
    bandwidth: float  # GB/s, which is bytes a nanosecond

    @classmethod
    def of(cls, device: torch.device | int) -> Self:
        gpu = torch.cuda.get_device_properties(device)
        double_rate = 2 * gpu.memory_clock_rate / 1e6 * gpu.memory_bus_width / 8
        bandwidth = _SHARED_LPDDR if gpu.is_integrated else double_rate
        return cls(gpu.multi_processor_count, gpu.L2_cache_size, bandwidth)


class Rates(NamedTuple):
    """Nanoseconds, as fitted on an H100 by benchmarks/tilings.py."""

    launch: float = 1600
    work_tile: float = 810  # to begin one and drain its last multiplies
    output: float = 0.047  # to round and stage one
    signal: float = 930  # from one worker to another
    send: float = 0.034  # one partial sum
    collect: float = 0.072  # one partial sum
    read: float = 1.08  # times what the bytes take at the chip's bandwidth
    throttle: float = 1.15  # times an SM's mean load: the clock drops when all are busy
    reread: float = 6.8e-5  # a byte that missed L2: memory's power comes out of the SMs' budget


@dataclass(frozen=True, eq=False)
class CostModel:
    # Each tiling, with the nanoseconds that an SM takes for 64 x 64 weights when memory keeps up.
    tilings: Mapping[Tiling, float]
    rates: Rates = field(default_factory=Rates)
    weight_bytes: float = 9 / 16  # of one element, as the kernel reads it
    token_bytes: float = 2

    def usable_tilings(self, batch_invariant: bool) -> list[Tiling]:
        """A batch-invariant plan never splits K, so every output is summed in column order."""
        return [tiling for tiling in self.tilings if tiling.k_groups == 1 or not batch_invariant]

    def choose_plan(self, problem: Problem, chip: Chip, batch_invariant: bool) -> Plan:
        """The plan that should be fastest."""
        # Batches can share a plan if every tiling that is weighed cuts them into as many tiles.
        wide = (tiling.block_m for tiling in self.tilings if tiling.block_m >= _WIDE)
        unit = math.gcd(*wide) if problem.tokens > 4 * _WIDE else 8
        rounded = problem._replace(tokens=ceildiv(problem.tokens, unit) * unit)
        return _choose_plan(self, rounded, chip, batch_invariant)

    def candidate_plans(self, problem: Problem, sms: int) -> list[Plan]:
        """Every schedule of the tilings that are neither far too wide nor far too narrow."""
        widest = max(problem.tokens * 2, 16, min(tiling.block_m for tiling in self.tilings))
        return [
            Plan(tiling, schedule)
            for tiling in self.tilings
            if min(problem.tokens // 4, _WIDE) <= tiling.block_m <= widest
            for schedule in schedules(problem, tiling, sms)
        ]

    def nanoseconds(self, problem: Problem, plan: Plan, chip: Chip, more_bytes: float = 0) -> float:
        """The slowest of the busiest worker, memory and the power limit, and what none hides."""
        tiling, (workers, split_tiles, span, share), rates = *plan, self.rates
        tiles, k_tiles = problem.tiles(tiling), problem.k_tiles(tiling)
        k_tile = self.tilings[tiling] * tiling.block_n * tiling.block_k / ATOM_WEIGHTS
        outputs = tiling.block_m * tiling.block_n
        overhead = rates.work_tile + rates.output * outputs

        busiest = ceildiv(tiles - split_tiles, workers) * (k_tiles * k_tile + overhead)
        reduction = reread = 0.0
        read = problem.rows * problem.columns * self.weight_bytes + more_bytes
        if split_tiles:
            in_step, lead = span % share == 0, (k_tiles - span) * k_tile
            splits = share // span + (1 if in_step else 2)
            busiest += share * k_tile + lead + splits * overhead
            signal = rates.signal / 2 if tiling.flags_each_pair else rates.signal
            # With a share of a tile or more, a peer sends first and the owner collects last.
            on_the_way = (signal + rates.send * outputs) * (share < span)
            peers = max(ceildiv(span, share) - 1, 1)
            reduction = max(on_the_way - lead, 0) + peers * rates.collect * outputs
            if not in_step:
                reread = split_tiles * k_tiles * self._bytes_missed(problem, tiling, chip)
        mean_load = tiles * k_tiles * k_tile / chip.sms
        throttled = rates.throttle * mean_load + reread * rates.reread
        slowest = _smooth_max(busiest, (read + reread) * rates.read / chip.bandwidth, throttled)
        return rates.launch + reduction + slowest

    def _bytes_missed(self, problem: Problem, tiling: Tiling, chip: Chip) -> float:
        """What a K tile reads from memory again when workers are at different columns."""
        x_stays_in_l2 = problem.tokens * problem.columns * self.token_bytes <= chip.l2_bytes / 2
        weights = (problem.token_tiles(tiling) > 1) * tiling.block_n * self.weight_bytes
        return (weights + (not x_stays_in_l2) * tiling.block_m * self.token_bytes) * tiling.block_k


@functools.lru_cache(maxsize=1 << 14)
def _choose_plan(model: CostModel, problem: Problem, chip: Chip, batch_invariant: bool) -> Plan:
    if batch_invariant:
        unsplit = model.usable_tilings(batch_invariant)
        plans = [Plan(tiling, whole_tiles(problem, tiling, chip.sms)) for tiling in unsplit]
    else:
        plans = model.candidate_plans(problem, chip.sms)
    return min(plans, key=lambda plan: model.nanoseconds(problem, plan, chip))


def _smooth_max(*times: float) -> float:
    """Limits that are close never overlap perfectly."""
    return sum(time**6 for time in times) ** (1 / 6)
