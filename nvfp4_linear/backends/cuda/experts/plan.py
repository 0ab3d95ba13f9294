"""Choose how many rows a tile of an expert has, without looking at the routing."""

import math
from typing import NamedTuple

from nvfp4_linear.backends.cuda.cost import Chip, CostModel
from nvfp4_linear.backends.cuda.schedule import Plan, Problem, whole_tiles
from nvfp4_linear.backends.cuda.tiling import Tiling


class Load(NamedTuple):
    slots: int
    experts: int

    def most_tiles(self, tile_tokens: int) -> int:
        """Whatever the routing: each busy expert can leave all but one row of a tile unused."""
        return (self.slots + min(self.slots, self.experts) * (tile_tokens - 1)) // tile_tokens

    @property
    def likely_busy(self) -> float:
        """The experts that get a slot, if slots choose at random."""
        return self.experts * (1 - (1 - 1 / self.experts) ** self.slots)

    def likely_tiles(self, tile_tokens: int) -> int:
        """An expert fills half of its last tile, on average."""
        return math.ceil(max(self.likely_busy, self.slots / tile_tokens + self.likely_busy / 2))


def choose_tilings(
    model: CostModel, chip: Chip, load: Load, shapes: list[tuple[int, int]], batch_invariant: bool
) -> list[Tiling]:
    """A tiling for each [N, K] of `shapes`. All have the same `tokens`."""

    def nanoseconds(tiling: Tiling, shape: tuple[int, int]) -> float:
        problem = Problem(load.likely_tiles(tiling.tokens) * tiling.tokens, *shape)
        plan = Plan(tiling, whole_tiles(problem, tiling, chip.sms))
        return model.nanoseconds(problem, plan, chip, matrices=load.likely_busy)

    def best(tokens: int, shape: tuple[int, int]) -> Tiling:
        return min((t for t in usable if t.tokens == tokens), key=lambda t: nanoseconds(t, shape))

    usable = [tiling for tiling in model.tilings if tiling.k_groups == 1 or not batch_invariant]
    choices = [[best(t.tokens, shape) for shape in shapes] for t in usable]
    return min(choices, key=lambda tilings: sum(map(nanoseconds, tilings, shapes)))
