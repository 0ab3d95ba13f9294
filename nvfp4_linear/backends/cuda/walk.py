"""A worker's walk through its `Schedule`, on the device. Producers and consumers each take it.

For one matrix, `Groups` is empty. For a layer of experts, their matrices, global scales and biases
lie one below the other, each tile of tokens belongs to one expert, and

    Groups[0]        is the number of such tiles
    Groups[1 + i]    is the expert of tile i
"""

from dataclasses import dataclass

import tilelang.language as T
from tvm.tirx import Buffer, PrimExpr

from nvfp4_linear.backends.cuda.compiler import await_inputs, is_given
from nvfp4_linear.backends.cuda.schedule import Schedule
from nvfp4_linear.backends.cuda.tiling import Tiling


@dataclass(frozen=True)
class Walk:
    """One worker's pieces: first those of shared tiles, then whole tiles."""

    schedule: Schedule
    Groups: Buffer
    rows: PrimExpr  # of one matrix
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
    """A run of steps of the tile whose corner in Y is at `token` and `row`."""

    token: PrimExpr
    row: PrimExpr
    expert: PrimExpr
    first_step: PrimExpr
    end_step: PrimExpr
    later_pieces: PrimExpr  # of this tile, held by the next workers


def reads_weights_once(walk: Walk) -> PrimExpr:
    """Whether one tile has all of a matrix's tokens, as most of the small tiles of experts do."""
    return T.Or(walk.token_tiles == 1, T.And(is_given(walk.Groups), walk.tile_tokens <= 32))


def first_strip(walk: Walk, piece: Piece, height: int) -> PrimExpr:
    """Where the piece's rows begin in a W that is held in strips of `height` rows."""
    return piece.expert * _ceildiv(walk.rows, height) + piece.row // height


def row_terms(
    walk: Walk, piece: Piece, row: PrimExpr, Scale: Buffer, Bias: Buffer
) -> tuple[PrimExpr, PrimExpr]:
    """The global scale and the bias of a tile's `row`. There may be one scale, and no bias."""
    at = piece.expert * walk.rows + piece.row + row
    bias = T.if_then_else(at < Bias.shape[0], Bias[at], T.cast(0, Bias.dtype))
    return Scale[T.min(at, Scale.shape[0] - 1)], bias


def once(value: PrimExpr) -> PrimExpr:
    """`value` in a register. TileLang would paste the expression into each use."""
    return T.alloc_var(T.int32, init=value)


@T.macro
def divide(a: PrimExpr, b: PrimExpr) -> tuple[PrimExpr, PrimExpr]:
    """The quotient and the remainder, worked out once and in 32 bits."""
    quotient = once(T.truncdiv(a, b))
    remainder = once(a - quotient * b)
    return quotient, remainder


def _ceildiv(a: PrimExpr, b: PrimExpr) -> PrimExpr:
    return T.truncdiv(a + b - 1, b)  # nothing here is negative, and truncating is cheaper


@T.macro
def start_walk(
    tiling: Tiling,
    arch: str,
    schedule: Schedule,
    block: PrimExpr,
    tile_tokens: PrimExpr,
    columns: PrimExpr,
    Y: Buffer,
    Groups: Buffer,
) -> Walk:
    # A tile's owner waits for the workers after it. Counting down makes those the blocks that
    # started before it, so it never waits for one that has no SM.
    worker = schedule.workers - 1 - block
    tokens, rows = Y.shape
    row_tiles, steps = _ceildiv(rows, tiling.rows), _ceildiv(columns, tiling.depth)
    token_tiles = once(_ceildiv(tokens, tile_tokens))
    if is_given(Groups):
        await_inputs(arch)
        token_tiles = Groups[0]

    begin = worker * schedule.share
    end = T.min(begin + schedule.share, schedule.shared_tiles * schedule.span)
    first = once(T.truncdiv(begin, schedule.span))
    shared = once(T.Select(begin < end, _ceildiv(end, schedule.span) - first, 0))
    whole = _ceildiv(token_tiles * row_tiles - schedule.shared_tiles - worker, schedule.workers)
    pieces = once(shared + whole)
    sizes = rows, tile_tokens, token_tiles, row_tiles, steps
    return Walk(schedule, Groups, *sizes, worker, first, shared, pieces)


@T.macro
def find_piece(tiling: Tiling, walk: Walk, index: PrimExpr) -> Piece:
    schedule = walk.schedule
    wave = index - walk.shared_pieces
    whole_tile = schedule.shared_tiles + wave * schedule.workers + walk.worker
    tile = once(T.Select(wave < 0, walk.first_shared_tile + index, whole_tile))

    begin = walk.worker * schedule.share - tile * schedule.span
    lead = walk.steps - schedule.span  # the owner's surplus
    end = T.min(begin + schedule.share + lead, walk.steps)
    first_step = once(T.Select(wave < 0 and begin > 0, begin + lead, 0))
    end_step = once(T.Select(wave < 0, end, walk.steps))
    later_pieces = once(_ceildiv(walk.steps - end_step, schedule.share))

    band_tiles = tiling.band_tokens // tiling.tokens
    band_start = once(T.truncdiv(tile, band_tiles * walk.row_tiles) * band_tiles)
    band_width = T.min(band_tiles, walk.token_tiles - band_start)
    in_band = tile - band_start * walk.row_tiles
    row_tile = once(T.truncdiv(in_band, band_width))
    token_tile = once(band_start + in_band - row_tile * band_width)
    expert = once(T.if_then_else(is_given(walk.Groups), walk.Groups[1 + token_tile], 0))
    corner = token_tile * walk.tile_tokens, row_tile * tiling.rows
    return Piece(*corner, expert, first_step, end_step, later_pieces)
