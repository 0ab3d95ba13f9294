"""From a warpgroup's sums to the output: add up a tile's parts, scale, round and store.

WGMMA leaves a thread two rows by two tokens of each eight:

    sums[4 i + 2 r + j]    is    row 2 quad + r,    token 8 i + 2 (thread % 4) + j
"""

from dataclasses import dataclass

import tilelang.language as T
from tilelang.layout import make_full_bank_swizzled_layout
from tvm.tirx import Buffer, PrimExpr

from nvfp4_linear.backends.hopper import tma
from nvfp4_linear.backends.hopper.decode import OPERAND_SCALE
from nvfp4_linear.backends.hopper.layout import BRICK
from nvfp4_linear.backends.hopper.tiling import WARP, WARPGROUP, Place, Tiling
from nvfp4_linear.backends.hopper.walk import Piece, Walk

_CONSUMERS_BARRIER = 1
_FIRST_GROUP_BARRIER = 2


@dataclass(frozen=True)
class RowTerms:
    """The global scale and the bias of each of a thread's rows."""

    scales: Buffer
    biases: Buffer


@T.macro
def load_row_terms(piece: Piece, place: Place, Scale: Buffer, Bias: Buffer) -> RowTerms:
    """`Scale` has one entry or one a row, and `Bias` none or one a row."""
    scales, biases = T.alloc_local((2,), T.float32), T.alloc_local((2,), Bias.dtype)
    for r in T.unroll(2):
        row = (piece.row_brick + place.row_group) * BRICK + place.quad * 2 + r
        scales[r] = Scale[T.min(row, Scale.shape[0] - 1)]
        biases[r] = T.if_then_else(row < Bias.shape[0], Bias[row], T.cast(0, Bias.dtype))
    return RowTerms(scales, biases)


@T.macro
def sum_k_groups(tiling: Tiling, place: Place, sums: Buffer) -> None:
    """Add the sums of a block's later K groups to the first's, through shared memory."""
    shape = (tiling.k_groups - 1, tiling.row_groups, tiling.sums // 4, WARPGROUP * 4)
    exchange = T.alloc_shared(shape, T.float32)
    T.sync_threads(_CONSUMERS_BARRIER, tiling.consumers)  # the last piece's sums have been read
    if place.k_group > 0:
        for i in T.unroll(tiling.sums // 4):
            for j in T.vectorized(4):
                at = place.thread * 4 + j
                exchange[place.k_group - 1, place.row_group, i, at] = sums[i * 4 + j]
    T.sync_threads(_CONSUMERS_BARRIER, tiling.consumers)
    if place.k_group == 0:
        for other in T.unroll(tiling.k_groups - 1):
            for i in T.unroll(tiling.sums // 4):
                for j in T.vectorized(4):
                    sums[i * 4 + j] += exchange[other, place.row_group, i, place.thread * 4 + j]


@T.macro
def send_sums(tiling: Tiling, place: Place, sums: Buffer, Slots: Buffer, worker: PrimExpr) -> None:
    """Leave this warp's sums for the same warp of the tile's owner."""
    for i in T.unroll(tiling.sums // 4):
        for j in T.vectorized(4):
            Slots[worker, place.warp, (i * WARP + place.lane) * 4 + j] = sums[i * 4 + j]
    T.sync_warp()
    if place.lane == 0:
        T.call_extern("handle", "nvfp4::raise_flag", _flag(tiling, place, Slots, worker))


@T.macro
def collect_sums(
    tiling: Tiling, place: Place, sums: Buffer, Slots: Buffer, first: PrimExpr, count: PrimExpr
) -> None:
    """Add what `count` workers from `first` on have sent."""
    if place.lane < count:
        T.call_extern("handle", "nvfp4::take_flag", _flag(tiling, place, Slots, first + place.lane))
    T.sync_warp()
    for other in T.unroll(count, unroll_factor=max(1, 16 // tiling.sums)):
        for i in T.unroll(tiling.sums // 4):
            for j in T.vectorized(4):
                sums[i * 4 + j] += Slots[first + other, place.warp, (i * WARP + place.lane) * 4 + j]


@T.macro
def store_tile(
    tiling: Tiling, walk: Walk, piece: Piece, place: Place, sums: Buffer, terms: RowTerms, Y: Buffer
) -> None:
    """Write the tile to shared memory, and let TMA store it while the next is multiplied."""
    staging = T.alloc_shared((tiling.row_groups, tiling.tokens, BRICK), Y.dtype)
    T.annotate_layout({staging: make_full_bank_swizzled_layout(staging)})
    pair = T.alloc_local((2,), T.float32)
    await_store(place)
    T.sync_threads(_FIRST_GROUP_BARRIER + place.row_group, WARPGROUP)
    for i in T.unroll(tiling.tokens // 8):
        for j in T.unroll(2):
            for r in T.unroll(2):
                scale, bias = terms.scales[r] * OPERAND_SCALE, T.cast(terms.biases[r], T.float32)
                pair[r] = sums[4 * i + 2 * r + j] * scale + bias
            token = 8 * i + 2 * (place.thread % 4) + j
            for r in T.vectorized(2):
                staging[place.row_group, token, 2 * place.quad + r] = T.cast(pair[r], Y.dtype)
    T.fence_proxy_async()
    T.sync_threads(_FIRST_GROUP_BARRIER + place.row_group, WARPGROUP)
    if place.thread == 0:
        row = (piece.row_brick + place.row_group) * BRICK
        tma.store_panel(Y, piece.token, walk.tile_tokens, row, staging, place.row_group)
        T.tma_store_arrive()


@T.macro
def await_store(place: Place) -> None:
    """Hold the thread that began the last store until TMA has read it out of shared memory."""
    if place.thread == 0:
        T.tma_store_wait(0)


def _flag(tiling: Tiling, place: Place, Slots: Buffer, worker: PrimExpr) -> PrimExpr:
    return T.access_ptr(Slots[worker, place.warp, tiling.sums * WARP], "rw")
