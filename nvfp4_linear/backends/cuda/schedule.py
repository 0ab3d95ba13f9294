"""Which block computes what. Every SM gets work, whatever the number of tiles.

The first `shared_tiles` tiles lie end to end on a line, `span` steps each, and each worker takes
`share` steps of it (stream-K). The other tiles are dealt out whole, in waves.

    tiles     |  0              |  1              |  2              |     3  4  5  6  7 ...
    workers   |  0         |  1         |  2         |  3           |     0  1  2  3  0 ...

The worker with a tile's first piece owns the tile: it adds the other pieces' float32 sums to its
own, in order, so the result never depends on timing. A `span` shorter than the tile leaves the
surplus steps to the owner, which then works while the others' sums are on their way.
"""

from collections.abc import Iterator
from typing import NamedTuple

from nvfp4_linear.backends.cuda.tiling import WARP, Tiling

MAX_PIECES = WARP  # of one tile: each lane of an owner's warp watches one other worker


class Problem(NamedTuple):
    tokens: int
    rows: int
    columns: int

    def token_tiles(self, tiling: Tiling) -> int:
        return ceildiv(self.tokens, tiling.tokens)

    def tiles(self, tiling: Tiling) -> int:
        return self.token_tiles(tiling) * ceildiv(self.rows, tiling.rows)

    def steps(self, tiling: Tiling) -> int:
        return ceildiv(self.columns, tiling.depth)

    def tile_tokens(self, tiling: Tiling) -> int:
        """The tokens that a tile really takes: all take about as many, so none is mostly empty."""
        unit = tiling.token_unit
        return ceildiv(self.tokens, self.token_tiles(tiling) * unit) * unit


class Schedule(NamedTuple):
    workers: int
    shared_tiles: int = 0
    span: int = 1
    share: int = 1


class Plan(NamedTuple):
    tiling: Tiling
    schedule: Schedule


def whole_tiles(problem: Problem, tiling: Tiling, sms: int) -> Schedule:
    return Schedule(min(problem.tiles(tiling), sms))


def schedules(problem: Problem, tiling: Tiling, sms: int) -> Iterator[Schedule]:
    """The schedules worth weighing. They differ in what becomes of the last, partial wave."""
    yield whole_tiles(problem, tiling, sms)
    tiles, steps = problem.tiles(tiling), problem.steps(tiling)
    if not (left := tiles % sms):
        return

    # Cut each tile in the same places, so that tiles that run together read the same columns.
    most = min(sms // left, steps, MAX_PIECES)
    for pieces in sorted({most, most * 3 // 4, most // 2} - {0, 1}):
        for share in range(max(1, steps // pieces - 2), steps // pieces + 1):
            yield Schedule(sms if tiles > sms else left * pieces, left, share * pieces, share)

    # Or spread them evenly over every SM, alone or with a full wave.
    for shared in (left, left + sms) if tiles > sms else (left,):
        share = max(ceildiv(shared * steps, sms), ceildiv(steps, MAX_PIECES - 1))
        if share % steps and steps % share:
            workers = sms if tiles > sms else ceildiv(shared * steps, share)
            yield Schedule(workers, shared, steps, share)


def ceildiv(a: int, b: int) -> int:
    return -(-a // b)
