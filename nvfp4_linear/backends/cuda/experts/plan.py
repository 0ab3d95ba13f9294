"""Choose how many rows a tile of an expert has, without looking at the routing."""

import math
from functools import partial
from statistics import NormalDist
from typing import NamedTuple

from nvfp4_linear.backends.cuda.cost import Chip, CostModel
from nvfp4_linear.backends.cuda.schedule import Plan, Problem, schedules, whole_tiles
from nvfp4_linear.backends.cuda.tiling import Tiling

_SORT_BYTES = 12e6  # what an H100 reads in the time of the two launches that sort


class Load(NamedTuple):
    routes: int
    experts: int

    def most_tiles(self, tile_tokens: int) -> int:
        """Whatever the routing: each busy expert can leave all but one row of a tile unused."""
        return (self.routes + min(self.routes, self.experts) * (tile_tokens - 1)) // tile_tokens

    @property
    def likely_busy(self) -> float:
        """The experts that get a route, if routes choose at random."""
        return self.experts * (1 - (1 - 1 / self.experts) ** self.routes)

    def is_worth_sorting(self, expert_bytes: float) -> bool:
        """Unsorted, an expert is read once for each of its routes."""
        return (self.routes - self.likely_busy) * expert_bytes > _SORT_BYTES

    def likely_tiles(self, tile_tokens: int) -> int:
        """An expert has a further tile whenever its count, which is about normal, passes one."""
        mean = self.routes / self.experts
        count = NormalDist(mean, math.sqrt(mean))
        surely = max(0, int(mean - 4 * count.stdev) // tile_tokens)
        ends = range((surely + 1) * tile_tokens, int(mean + 4 * count.stdev) + 1, tile_tokens)
        further = surely + sum(1 - count.cdf(end + 0.5) for end in ends)
        return math.ceil(self.likely_busy + self.experts * further)


class Tiles(NamedTuple):
    tokens: int  # a tiling may have room for more, for the sake of its many rows
    tilings: list[Tiling]  # of each projection


def likely_work(
    model: CostModel, chip: Chip, load: Load, tokens: int, shape: tuple[int, int], tiling: Tiling
) -> tuple[Problem, Plan, Chip, float]:
    """What `model.nanoseconds` takes, for a projection whose tiles have `tokens` rows."""
    (rows, columns), tiles = shape, load.likely_tiles(tokens)
    problem = Problem(tiles * tiling.block_m, rows, columns)
    other_matrices = (load.likely_busy - 1) * rows * columns * model.weight_bytes
    padded_rows = tiles * tokens * (columns * model.token_bytes + rows * 2)
    plan = Plan(tiling, whole_tiles(problem, tiling, chip.sms))
    return problem, plan, chip, other_matrices + padded_rows


def choose_tiles(
    model: CostModel, chip: Chip, load: Load, shapes: list[tuple[int, int]], batch_invariant: bool
) -> Tiles:
    """For projections whose matrices are the [N, K] of `shapes`."""

    def nanoseconds(tokens: int, shape: tuple[int, int], tiling: Tiling) -> float:
        return model.nanoseconds(*likely_work(model, chip, load, tokens, shape, tiling))

    usable, options = model.usable_tilings(batch_invariant), []
    for tokens in sorted({tiling.block_m for tiling in model.tilings}):
        roomy = [tiling for tiling in usable if tiling.block_m >= tokens]
        tilings = [min(roomy, key=partial(nanoseconds, tokens, shape)) for shape in shapes]
        time = sum(map(partial(nanoseconds, tokens), shapes, tilings))
        options.append((time, Tiles(tokens, tilings)))
    return min(options)[1]


def plan_unsorted(
    model: CostModel, chip: Chip, load: Load, shape: tuple[int, int], batch_invariant: bool
) -> tuple[Problem, Plan]:
    """Each route is a tile. Their number is known, so they can be split along K."""
    other_matrices = (load.routes - 1) * math.prod(shape) * model.weight_bytes
    options = []
    for tiling in model.usable_tilings(batch_invariant):
        problem = Problem(load.routes * tiling.block_m, *shape)
        for schedule in schedules(problem, tiling, chip.sms):
            if not (batch_invariant and schedule.split_tiles):
                options.append((problem, Plan(tiling, schedule)))
    return min(
        options, key=lambda option: model.nanoseconds(option[0], option[1], chip, other_matrices)
    )
