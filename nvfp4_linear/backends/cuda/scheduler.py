"""The tile scheduler: a worker's part of a `Schedule`, on the device. Every role runs it."""

from dataclasses import dataclass
from typing import NamedTuple

import tilelang.language as T
from tvm.tirx import Buffer, PrimExpr

from nvfp4_linear.backends.cuda.compiler import await_inputs, is_given
from nvfp4_linear.backends.cuda.experts import MAX_EXPERTS
from nvfp4_linear.backends.cuda.intrinsics import once
from nvfp4_linear.backends.cuda.schedule import Problem, Schedule
from nvfp4_linear.backends.cuda.tiling import Tiling


class ExpertMap(NamedTuple):
    """Which expert each tile of tokens belongs to. For one matrix, `Groups` is empty.

    Experts' matrices, global scales and biases lie one below the other. If routes are sorted,
    Groups[0] is the number of tiles and Groups[1 + i] the expert of tile i. If they are not, each
    route is a tile of one token: Groups[i] is its expert, and X has a row for every `top` tiles.
    """

    Groups: Buffer
    top: PrimExpr = 0  # 0 if sorted
    is_ready: PrimExpr = 0  # Groups is older than the kernel before, so it can be read at once

    @property
    def is_given(self) -> PrimExpr:
        return T.Or(is_given(self.Groups), self.top > 0)

    def read(self, index: PrimExpr) -> PrimExpr:
        """Past L1, which may still hold what this memory was before."""
        return T.call_extern("int32", "__ldcg", T.access_ptr(self.Groups[index], "r"))


@dataclass(frozen=True)
class WorkTile:
    """A run of K tiles of the output tile whose corner in Y is at `token` and `row`."""

    token: PrimExpr
    row: PrimExpr
    expert: PrimExpr
    k_begin: PrimExpr
    k_end: PrimExpr
    peers: PrimExpr  # the next workers, which have the rest of this tile


@dataclass(frozen=True)
class TileScheduler:
    """One worker's work: first its runs of split tiles, then whole tiles."""

    schedule: Schedule
    experts: ExpertMap
    tokens: PrimExpr
    rows: PrimExpr  # of one matrix
    columns: PrimExpr
    tile_tokens: PrimExpr
    token_tiles: PrimExpr
    row_tiles: PrimExpr
    k_tiles: PrimExpr  # in a whole tile
    worker: PrimExpr
    first_split_tile: PrimExpr
    split_work: PrimExpr
    work_count: PrimExpr

    @property
    def reads_weights_once(self) -> PrimExpr:
        """Whether one tile has all of a matrix's tokens, as most small tiles of experts do."""
        return T.Or(self.token_tiles == 1, T.And(self.experts.is_given, self.tile_tokens <= 32))

    def first_strip(self, work: WorkTile, height: int) -> PrimExpr:
        """Where the tile's rows begin in a W that is held in strips of `height` rows."""
        return work.expert * _ceildiv(self.rows, height) + work.row // height

    def x_token(self, work: WorkTile) -> PrimExpr:
        """Where the tile's tokens begin in X."""
        top = self.experts.top
        return T.if_then_else(top > 1, _divide(work.token, top), work.token)

    def token_tile(self, token: PrimExpr) -> PrimExpr:
        return _divide(token, self.tile_tokens)

    def token_count(self, work: WorkTile) -> PrimExpr:
        return T.min(self.tile_tokens, self.tokens - work.token)


def row_terms(row: PrimExpr, Scale: Buffer, Bias: Buffer) -> tuple[PrimExpr, PrimExpr]:
    """The global scale and the bias of a `row`. There may be one scale, and no bias."""
    bias = T.if_then_else(row < Bias.shape[0], Bias[row], T.cast(0, Bias.dtype))
    return Scale[T.min(row, Scale.shape[0] - 1)], bias


def _divide(a: PrimExpr, b: PrimExpr) -> PrimExpr:
    """Nothing here is negative, and no quotient is over MAX_TILES."""
    if isinstance(b, int):
        return T.truncdiv(a, b)
    return T.call_pure_extern("int32", "nvfp4::divide", a, b)


def _ceildiv(a: PrimExpr, b: PrimExpr) -> PrimExpr:
    return _divide(a + b - 1, b)


@T.macro
def make_scheduler(
    tiling: Tiling,
    arch: str,
    problem: Problem,
    schedule: Schedule,
    block: PrimExpr,
    tile_tokens: PrimExpr,
    experts: ExpertMap,
) -> TileScheduler:
    # A tile's owner waits for the workers after it. Counting down makes those the blocks that
    # started before it, so it never waits for one that has no SM.
    worker = schedule.workers - 1 - block
    tokens, rows, columns = problem
    row_tiles, k_tiles = _ceildiv(rows, tiling.block_n), _ceildiv(columns, tiling.block_k)
    token_tiles = once(_ceildiv(tokens, tile_tokens))
    if experts.is_given:
        if experts.is_ready == 0:
            await_inputs(arch)
        if experts.top == 0:
            token_tiles = experts.read(0)

    begin = worker * schedule.share
    end = T.min(begin + schedule.share, schedule.split_tiles * schedule.span)
    first = once(_divide(begin, schedule.span))
    split = once(T.Select(begin < end, _ceildiv(end, schedule.span) - first, 0))
    whole = _ceildiv(token_tiles * row_tiles - schedule.split_tiles - worker, schedule.workers)
    work_count = once(split + whole)
    sizes = tokens, rows, columns, tile_tokens, token_tiles, row_tiles, k_tiles
    return TileScheduler(schedule, experts, *sizes, worker, first, split, work_count)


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

    band_tiles = tiling.band_tiles
    band_start = once(_divide(tile, band_tiles * scheduler.row_tiles) * band_tiles)
    band_width = T.min(band_tiles, scheduler.token_tiles - band_start)
    in_band = tile - band_start * scheduler.row_tiles
    row_tile = once(_divide(in_band, band_width))
    token_tile = once(band_start + in_band - row_tile * band_width)
    expert, experts = once(0), scheduler.experts
    if experts.is_given:  # an absent expert lies beyond W, and so reads as zeros
        found = T.cast(experts.read(token_tile + T.Select(experts.top == 0, 1, 0)), T.uint32)
        expert = T.cast(T.min(found, T.uint32(MAX_EXPERTS)), T.int32)
    corner = token_tile * scheduler.tile_tokens, row_tile * tiling.block_n
    return WorkTile(*corner, expert, k_begin, k_end, peers)
