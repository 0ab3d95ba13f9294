"""Add up the parts of a tile's sums: within a block, then between workers, in one fixed order."""

from collections.abc import Callable

import tilelang.language as T
from tvm.tirx import Buffer, PrimExpr

from nvfp4_linear.backends.cuda.compiler import call
from nvfp4_linear.backends.cuda.ring import Ring, watchdog
from nvfp4_linear.backends.cuda.tiling import WARP, Place, Tiling
from nvfp4_linear.backends.cuda.walk import Piece, Walk

CONSUMERS_BARRIER = 1


@T.macro
def finish_piece(
    tiling: Tiling,
    ring: Ring,
    walk: Walk,
    piece: Piece,
    place: Place,
    sums: Buffer,
    Slots: Buffer,
    store_tile: Callable[[], None],
) -> None:
    """Pass `sums` on, or, in the warps that own the tile, complete and store them."""
    if tiling.k_groups > 1:
        sum_k_groups(tiling, place, sums)
    if place.k_group == 0:
        if piece.first_step > 0:
            send_sums(tiling, place, sums, Slots, walk.worker)
        else:
            collect_sums(tiling, ring, place, sums, Slots, walk.worker + 1, piece.later_pieces)
            store_tile()


@T.macro
def sum_k_groups(tiling: Tiling, place: Place, sums: Buffer) -> None:
    """Add the sums of a block's later K groups to the first's, through shared memory."""
    shape = (tiling.k_groups - 1, tiling.group_warps, tiling.sums * WARP)
    exchange = T.alloc_shared(shape, T.float32)
    T.sync_threads(CONSUMERS_BARRIER, tiling.consumers)  # the last piece's sums have been read
    if place.k_group > 0:
        for i in T.unroll(tiling.sums // 4):
            for j in T.vectorized(4):
                exchange[place.k_group - 1, place.warp, _at(place, i) + j] = sums[i * 4 + j]
    T.sync_threads(CONSUMERS_BARRIER, tiling.consumers)
    if place.k_group == 0:
        for other in T.unroll(tiling.k_groups - 1):
            for i in T.unroll(tiling.sums // 4):
                for j in T.vectorized(4):
                    sums[i * 4 + j] += exchange[other, place.warp, _at(place, i) + j]


@T.macro
def send_sums(tiling: Tiling, place: Place, sums: Buffer, Slots: Buffer, worker: PrimExpr) -> None:
    """Leave this warp's sums for the same warp of the tile's owner."""
    for i in T.unroll(tiling.sums // 4):
        for j in T.vectorized(4):
            Slots[worker, place.warp, _at(place, i) + j] = sums[i * 4 + j]
    T.sync_warp()
    if place.lane == 0:
        call("raise_flag", _flag(tiling, place, Slots, worker))


@T.macro
def collect_sums(
    tiling: Tiling,
    ring: Ring,
    place: Place,
    sums: Buffer,
    Slots: Buffer,
    first: PrimExpr,
    count: PrimExpr,
) -> None:
    """Add what `count` workers from `first` on have sent."""
    if place.lane < count:
        call("take_flag", _flag(tiling, place, Slots, first + place.lane), *watchdog(ring))
    T.sync_warp()
    for other in T.unroll(count, unroll_factor=max(1, 16 // tiling.sums)):
        for i in T.unroll(tiling.sums // 4):
            for j in T.vectorized(4):
                sums[i * 4 + j] += Slots[first + other, place.warp, _at(place, i) + j]


def _at(place: Place, quartet: PrimExpr) -> PrimExpr:
    """Where four of a thread's sums lie among its warp's."""
    return (quartet * WARP + place.lane) * 4


def _flag(tiling: Tiling, place: Place, Slots: Buffer, worker: PrimExpr) -> PrimExpr:
    return T.access_ptr(Slots[worker, place.warp, tiling.sums * WARP], "rw")
