"""Which block computes what. Every SM gets work, whatever the number of tiles.

The first `split_tiles` output tiles lie end to end on a line, `span` K tiles each, and each worker
takes `share` K tiles of it (stream-K). The other output tiles are dealt out whole, in waves.

    tiles     |  0              |  1              |  2              |     3  4  5  6  7 ...
    workers   |  0         |  1         |  2         |  3           |     0  1  2  3  0 ...

The worker with a tile's first split owns the tile: it adds its peers' float32 partial sums to its
own, in order, so the result never depends on timing. A `span` shorter than the tile leaves the
surplus to the owner, which then works while the partial sums are on their way.
"""

from collections.abc import Iterator
from typing import NamedTuple

from nvfp4_linear.backends.cuda.tiling import WARP, Tiling

MAX_TILES = 1 << 20  # of one product: the kernels divide tile numbers as floats
MAX_SPLITS = WARP  # of one tile: each lane of an owner's warp watches one other worker

_ROUNDING_WARPS = 2  # of a worker
# On an H100, one of them takes as long to round a token as the main loop takes for this many.
_ROUNDING_COST = 128


class Problem(NamedTuple):
    tokens: int
    rows: int
    columns: int

    def token_tiles(self, tiling: Tiling) -> int:
        return ceildiv(self.tokens, tiling.block_m)

    def tiles(self, tiling: Tiling) -> int:
        return self.token_tiles(tiling) * ceildiv(self.rows, tiling.block_n)

    def k_tiles(self, tiling: Tiling) -> int:
        return ceildiv(self.columns, tiling.block_k)

    def tile_tokens(self, tiling: Tiling) -> int:
        """The tokens that a tile really takes: all take about as many, so none is mostly empty."""
        unit = tiling.token_unit
        return ceildiv(self.tokens, self.token_tiles(tiling) * unit) * unit


class Schedule(NamedTuple):
    workers: int
    split_tiles: int = 0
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
    tiles, k_tiles = problem.tiles(tiling), problem.k_tiles(tiling)
    if not (left := tiles % sms):
        return

    # Cut each tile in the same places, so that tiles that run together read the same columns.
    most = min(sms // left, k_tiles, MAX_SPLITS)
    for splits in sorted({most, most * 3 // 4, most // 2} - {0, 1}):
        for share in range(max(1, k_tiles // splits - 2), k_tiles // splits + 1):
            yield Schedule(sms if tiles > sms else left * splits, left, share * splits, share)

    # Or spread them evenly over every SM, alone or with a full wave.
    for cut in (left, left + sms) if tiles > sms else (left,):
        share = max(ceildiv(cut * k_tiles, sms), ceildiv(k_tiles, MAX_SPLITS - 1))
        if share % k_tiles and k_tiles % share:
            workers = sms if tiles > sms else ceildiv(cut * k_tiles, share)
            yield Schedule(workers, cut, k_tiles, share)


def late_tokens(problem: Problem, plan: Plan) -> int:
    """How many of the last tokens the multiply can round itself, without ever waiting for one.

    A band's tokens must be ready when its first tile starts. What the rounding warps cannot do in
    the waves before that is `early`, and goes to the quantizer.
    """
    tiling, (workers, split_tiles, _, _) = plan
    if not tiling.rounds_tokens:
        return 0
    idle = (split_tiles - problem.tiles(tiling)) % workers  # in the last wave, so they can wait
    band, tile_tokens, early = tiling.band_tiles, problem.tile_tokens(tiling), 0
    for first in range(0, problem.token_tiles(tiling), band):
        whole = first * ceildiv(problem.rows, tiling.block_n) - split_tiles  # tiles before the band
        waves = split_tiles / workers + (whole + idle) // workers if whole >= 0 else 0
        rounded = int(waves * tiling.block_m / _ROUNDING_COST) * _ROUNDING_WARPS * workers
        early = max(early, min((first + band) * tile_tokens, problem.tokens) - rounded)
    return problem.tokens - early


def ceildiv(a: int, b: int) -> int:
    return -(-a // b)
