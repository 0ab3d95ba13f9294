"""Split-K reduction: within a block, then between workers, always in the same order."""

from collections.abc import Callable

import tilelang.language as T
from tvm.tirx import Buffer, PrimExpr

from nvfp4_linear.backends.cuda.compiler import call
from nvfp4_linear.backends.cuda.pipeline import Pipeline, watchdog
from nvfp4_linear.backends.cuda.scheduler import TileScheduler, WorkTile
from nvfp4_linear.backends.cuda.tiling import WARP, ThreadCoord, Tiling

CONSUMERS_BARRIER = 1


@T.macro
def reduce_and_store(
    tiling: Tiling,
    pipeline: Pipeline,
    scheduler: TileScheduler,
    work: WorkTile,
    coord: ThreadCoord,
    acc: Buffer,
    Partials: Buffer,
    store_tile: Callable[[], None],
) -> None:
    """Hand `acc` to the tile's owner or, in the owner's warps, complete and store it."""
    if tiling.k_groups > 1:
        reduce_k_groups(tiling, coord, acc)
    if coord.k_group == 0:
        send, add = (
            (post_pairs, add_pairs) if tiling.flags_each_pair else (store_partials, add_partials)
        )
        if work.k_begin > 0:
            send(tiling, coord, acc, Partials, scheduler.worker)
        else:
            add(tiling, pipeline, coord, acc, Partials, scheduler.worker + 1, work.peers)
            store_tile()


@T.macro
def reduce_k_groups(tiling: Tiling, coord: ThreadCoord, acc: Buffer) -> None:
    """Add the accumulators of a block's later K groups to the first's, through shared memory."""
    shape = (tiling.k_groups - 1, tiling.group_warps, tiling.acc_size * WARP)
    partials = T.alloc_shared(shape, T.float32)
    T.sync_threads(CONSUMERS_BARRIER, tiling.consumers)  # the last tile's have been read
    if coord.k_group > 0:
        for i in T.unroll(tiling.acc_size // 4):
            for j in T.vectorized(4):
                partials[coord.k_group - 1, coord.warp, _at(coord, i) + j] = acc[i * 4 + j]
    T.sync_threads(CONSUMERS_BARRIER, tiling.consumers)
    if coord.k_group == 0:
        for other in T.unroll(tiling.k_groups - 1):
            for i in T.unroll(tiling.acc_size // 4):
                for j in T.vectorized(4):
                    acc[i * 4 + j] += partials[other, coord.warp, _at(coord, i) + j]


@T.macro
def store_partials(
    tiling: Tiling, coord: ThreadCoord, acc: Buffer, Partials: Buffer, worker: PrimExpr
) -> None:
    """Leave this warp's accumulators for the same warp of the tile's owner."""
    for i in T.unroll(tiling.acc_size // 4):
        for j in T.vectorized(4):
            Partials[worker, coord.warp, _at(coord, i) + j] = acc[i * 4 + j]
    T.sync_warp()
    if coord.lane == 0:
        call("raise_flag", _flag(tiling, coord, Partials, worker))


@T.macro
def add_partials(
    tiling: Tiling,
    pipeline: Pipeline,
    coord: ThreadCoord,
    acc: Buffer,
    Partials: Buffer,
    first: PrimExpr,
    count: PrimExpr,
) -> None:
    """Add what `count` workers from `first` on have sent."""
    if coord.lane < count:
        call("take_flag", _flag(tiling, coord, Partials, first + coord.lane), *watchdog(pipeline))
    T.sync_warp()
    for other in T.unroll(first, first + count, unroll_factor=max(1, 16 // tiling.acc_size)):
        for i in T.unroll(tiling.acc_size // 4):
            if (
                tiling.partials_in_flight < tiling.acc_size
                and i * 4 % tiling.partials_in_flight == 0
            ):
                T.sync_warp()  # which no load is moved across
            for j in T.vectorized(4):
                acc[i * 4 + j] += Partials[other, coord.warp, _at(coord, i) + j]


@T.macro
def post_pairs(
    tiling: Tiling, coord: ThreadCoord, acc: Buffer, Partials: Buffer, worker: PrimExpr
) -> None:
    """As `store_partials`, in twice the bytes and half the time."""
    for i in T.unroll(tiling.acc_size // 2):
        call(
            "post_pair",
            T.access_ptr(Partials[worker, coord.warp, _at(coord, i)], "w"),
            acc[2 * i],
            acc[2 * i + 1],
        )


@T.macro
def add_pairs(
    tiling: Tiling,
    pipeline: Pipeline,
    coord: ThreadCoord,
    acc: Buffer,
    Partials: Buffer,
    first: PrimExpr,
    count: PrimExpr,
) -> None:
    pairs, peers = tiling.acc_size // 2, 16 // tiling.acc_size  # that are waited for together
    stride = Partials.shape[1] * Partials.shape[2]
    for peer in T.unroll(0, count, peers, unroll_factor=1):
        call(
            f"add_pairs<{pairs}, {peers}>",
            T.access_ptr(acc[0], "rw"),
            T.access_ptr(Partials[first + peer, coord.warp, _at(coord, 0)], "rw"),
            *(stride, count - peer, *watchdog(pipeline)),
        )
    T.sync_warp()


def _at(coord: ThreadCoord, quartet: PrimExpr) -> PrimExpr:
    """Where four of a thread's accumulators lie among its warp's."""
    return (quartet * WARP + coord.lane) * 4


def _flag(tiling: Tiling, coord: ThreadCoord, Partials: Buffer, worker: PrimExpr) -> PrimExpr:
    return T.access_ptr(Partials[worker, coord.warp, tiling.acc_size * WARP], "rw")
