"""A block's walk through its `Schedule`, on the device. Producer and consumers each take it."""

from dataclasses import dataclass

import tilelang.language as T
from tvm.tirx import PrimExpr

from nvfp4_linear.backends.hopper.schedule import Schedule
from nvfp4_linear.backends.hopper.tiling import Tiling

# Tiles are numbered token tile first, within bands of this many tokens. So a band's activations
# stay in L2 while the weights stream past, and tiles that run together read the same weights.
BAND_TOKENS = 1024


@dataclass(frozen=True)
class Walk:
    """One worker's pieces: first those of shared tiles, then whole tiles."""

    schedule: Schedule
    tile_tokens: PrimExpr
    token_tiles: PrimExpr
    row_tiles: PrimExpr
    steps: PrimExpr  # in a whole tile
    worker: PrimExpr
    first_shared_tile: PrimExpr
    shared_pieces: PrimExpr
    pieces: PrimExpr


@dataclass(frozen=True)
class Piece:
    """A run of steps of the tile whose corner is at `token` and `row_brick`."""

    token: PrimExpr
    row_brick: PrimExpr
    first_step: PrimExpr
    end_step: PrimExpr
    later_pieces: PrimExpr  # of this tile, held by the next workers


def _ceildiv(a: PrimExpr, b: PrimExpr) -> PrimExpr:
    return T.truncdiv(a + b - 1, b)  # nothing here is negative, and truncating is cheaper


def _once(value: PrimExpr) -> PrimExpr:
    """`value` in a register. TileLang would paste the expression into each use."""
    return T.alloc_var(T.int32, init=value)


@T.macro
def start_walk(
    tiling: Tiling,
    schedule: Schedule,
    block: PrimExpr,
    tokens: PrimExpr,
    tile_tokens: PrimExpr,
    bricks_down: PrimExpr,
    bricks_across: PrimExpr,
) -> Walk:
    # A tile's owner waits for the workers after it. Counting down makes those the blocks that
    # started before it, so it never waits for one that has no SM.
    worker = schedule.workers - 1 - block
    token_tiles = _ceildiv(tokens, tile_tokens)
    row_tiles = _ceildiv(bricks_down, tiling.row_groups)
    steps = _ceildiv(bricks_across, tiling.step_bricks)

    begin = worker * schedule.share
    end = T.min(begin + schedule.share, schedule.shared_tiles * schedule.span)
    first = _once(T.truncdiv(begin, schedule.span))
    shared = _once(T.Select(begin < end, _ceildiv(end, schedule.span) - first, 0))
    whole = _ceildiv(token_tiles * row_tiles - schedule.shared_tiles - worker, schedule.workers)
    pieces = _once(shared + whole)
    return Walk(schedule, tile_tokens, token_tiles, row_tiles, steps, worker, first, shared, pieces)


@T.macro
def find_piece(tiling: Tiling, walk: Walk, index: PrimExpr) -> Piece:
    schedule = walk.schedule
    wave = index - walk.shared_pieces
    whole_tile = schedule.shared_tiles + wave * schedule.workers + walk.worker
    tile = _once(T.Select(wave < 0, walk.first_shared_tile + index, whole_tile))

    begin = walk.worker * schedule.share - tile * schedule.span
    lead = walk.steps - schedule.span  # the owner's surplus
    end = T.min(begin + schedule.share + lead, walk.steps)
    first_step = _once(T.Select(wave < 0 and begin > 0, begin + lead, 0))
    end_step = _once(T.Select(wave < 0, end, walk.steps))
    later_pieces = _once(_ceildiv(walk.steps - end_step, schedule.share))

    band_tiles = BAND_TOKENS // tiling.tokens
    band_start = _once(T.truncdiv(tile, band_tiles * walk.row_tiles) * band_tiles)
    band_width = T.min(band_tiles, walk.token_tiles - band_start)
    in_band = tile - band_start * walk.row_tiles
    row_tile = _once(T.truncdiv(in_band, band_width))
    token = _once((band_start + in_band - row_tile * band_width) * walk.tile_tokens)
    row_brick = row_tile * tiling.row_groups
    return Piece(token, row_brick, first_step, end_step, later_pieces)
