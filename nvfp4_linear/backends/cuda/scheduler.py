"""The tile scheduler: a worker's part of a `Schedule`, on the device. Every role runs it.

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
class TileScheduler:
    """One worker's work: first its runs of split tiles, then whole tiles."""

    schedule: Schedule
    Groups: Buffer
    rows: PrimExpr  # of one matrix
    tile_tokens: PrimExpr
    token_tiles: PrimExpr
    row_tiles: PrimExpr
    k_tiles: PrimExpr  # in a whole tile
    worker: PrimExpr
    first_split_tile: PrimExpr
    split_work: PrimExpr
    work_count: PrimExpr


@dataclass(frozen=True)
class WorkTile:
    """A run of K tiles of the output tile whose corner in Y is at `token` and `row`."""

    token: PrimExpr
    row: PrimExpr
    expert: PrimExpr
    k_begin: PrimExpr
    k_end: PrimExpr
    peers: PrimExpr  # the next workers, which have the rest of this tile


def reads_weights_once(scheduler: TileScheduler) -> PrimExpr:
    """Whether one tile has all of a matrix's tokens, as most of the small tiles of experts do."""
    return T.Or(
        scheduler.token_tiles == 1, T.And(is_given(scheduler.Groups), scheduler.tile_tokens <= 32)
    )


def first_strip(scheduler: TileScheduler, work: WorkTile, height: int) -> PrimExpr:
    """Where the tile's rows begin in a W that is held in strips of `height` rows."""
    return work.expert * _ceildiv(scheduler.rows, height) + work.row // height


def row_terms(
    scheduler: TileScheduler, work: WorkTile, row: PrimExpr, Scale: Buffer, Bias: Buffer
) -> tuple[PrimExpr, PrimExpr]:
    """The global scale and the bias of a tile's `row`. There may be one scale, and no bias."""
    at = work.expert * scheduler.rows + work.row + row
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
def make_scheduler(
    tiling: Tiling,
    arch: str,
    schedule: Schedule,
    block: PrimExpr,
    tile_tokens: PrimExpr,
    columns: PrimExpr,
    Y: Buffer,
    Groups: Buffer,
) -> TileScheduler:
    # A tile's owner waits for the workers after it. Counting down makes those the blocks that
    # started before it, so it never waits for one that has no SM.
    worker = schedule.workers - 1 - block
    tokens, rows = Y.shape
    row_tiles, k_tiles = _ceildiv(rows, tiling.block_n), _ceildiv(columns, tiling.block_k)
    token_tiles = once(_ceildiv(tokens, tile_tokens))
    if is_given(Groups):
        await_inputs(arch)
        token_tiles = Groups[0]

    begin = worker * schedule.share
    end = T.min(begin + schedule.share, schedule.split_tiles * schedule.span)
    first = once(T.truncdiv(begin, schedule.span))
    split = once(T.Select(begin < end, _ceildiv(end, schedule.span) - first, 0))
    whole = _ceildiv(token_tiles * row_tiles - schedule.split_tiles - worker, schedule.workers)
    work_count = once(split + whole)
    sizes = rows, tile_tokens, token_tiles, row_tiles, k_tiles
    return TileScheduler(schedule, Groups, *sizes, worker, first, split, work_count)


@T.macro
def get_work(tiling: Tiling, scheduler: TileScheduler, index: PrimExpr) -> WorkTile:
    schedule = scheduler.schedule
    wave = index - scheduler.split_work
    whole_tile = schedule.split_tiles + wave * schedule.workers + scheduler.worker
    tile = once(T.Select(wave < 0, scheduler.first_split_tile + index, whole_tile))

    begin = scheduler.worker * schedule.share - tile * schedule.span
    lead = scheduler.k_tiles - schedule.span  # the owner's surplus
    end = T.min(begin + schedule.share + lead, scheduler.k_tiles)
    k_begin = once(T.Select(wave < 0 and begin > 0, begin + lead, 0))
    k_end = once(T.Select(wave < 0, end, scheduler.k_tiles))
    peers = once(_ceildiv(scheduler.k_tiles - k_end, schedule.share))

    band_tiles = tiling.band_tokens // tiling.block_m
    band_start = once(T.truncdiv(tile, band_tiles * scheduler.row_tiles) * band_tiles)
    band_width = T.min(band_tiles, scheduler.token_tiles - band_start)
    in_band = tile - band_start * scheduler.row_tiles
    row_tile = once(T.truncdiv(in_band, band_width))
    token_tile = once(band_start + in_band - row_tile * band_width)
    expert = once(T.if_then_else(is_given(scheduler.Groups), scheduler.Groups[1 + token_tile], 0))
    corner = token_tile * scheduler.tile_tokens, row_tile * tiling.block_n
    return WorkTile(*corner, expert, k_begin, k_end, peers)
