"""From a warpgroup's sums to the output: scale, round and store.

WGMMA leaves a thread two rows by two tokens of each eight:

    sums[4 i + 2 r + j]    is    row 2 quad + r,    token 8 i + 2 (thread % 4) + j
"""

from dataclasses import dataclass

import tilelang.language as T
from tilelang.layout import make_full_bank_swizzled_layout
from tvm.tirx import Buffer, PrimExpr

from nvfp4_linear.backends.cuda import tma
from nvfp4_linear.backends.cuda.scheduler import TileScheduler, WorkTile, row_terms
from nvfp4_linear.backends.cuda.split_k import CONSUMERS_BARRIER
from nvfp4_linear.backends.cuda.tiling import WARPGROUP
from nvfp4_linear.backends.hopper.decode import OPERAND_SCALE
from nvfp4_linear.backends.hopper.layout import ATOM
from nvfp4_linear.backends.hopper.pipeline import panels
from nvfp4_linear.backends.hopper.tiling import HopperCoord, HopperTiling

_FIRST_GROUP_BARRIER = CONSUMERS_BARRIER + 1


@dataclass(frozen=True)
class RowTerms:
    """The global scale and the bias of each of a thread's rows."""

    scales: Buffer
    biases: Buffer


@T.macro
def load_row_terms(
    scheduler: TileScheduler, work: WorkTile, coord: HopperCoord, Scale: Buffer, Bias: Buffer
) -> RowTerms:
    scales, biases = T.alloc_local((2,), T.float32), T.alloc_local((2,), Bias.dtype)
    for r in T.unroll(2):
        row = coord.row_group * ATOM + coord.quad * 2 + r
        scales[r], biases[r] = row_terms(scheduler, work, row, Scale, Bias)
    return RowTerms(scales, biases)


@T.macro
def store_tile(
    tiling: HopperTiling,
    scheduler: TileScheduler,
    work: WorkTile,
    coord: HopperCoord,
    acc: Buffer,
    terms: RowTerms,
    Y: Buffer,
) -> None:
    """Write the tile to shared memory, and let TMA store it while the next is multiplied."""
    staging = T.alloc_shared((tiling.row_groups, tiling.block_m, ATOM), Y.dtype)
    T.annotate_layout({staging: make_full_bank_swizzled_layout(staging)})
    pair = T.alloc_local((2,), T.float32)
    await_store(coord.thread)
    T.sync_threads(_FIRST_GROUP_BARRIER + coord.row_group, WARPGROUP)
    for i in T.unroll(tiling.block_m // 8):
        for j in T.unroll(2):
            for r in T.unroll(2):
                scale, bias = terms.scales[r] * OPERAND_SCALE, T.cast(terms.biases[r], T.float32)
                pair[r] = acc[4 * i + 2 * r + j] * scale + bias
            token = 8 * i + 2 * (coord.thread % 4) + j
            for r in T.vectorized(2):
                staging[coord.row_group, token, 2 * coord.quad + r] = T.cast(pair[r], Y.dtype)
    T.fence_proxy_async()
    T.sync_threads(_FIRST_GROUP_BARRIER + coord.row_group, WARPGROUP)
    if coord.thread == 0:
        corner = work.token, work.row + coord.row_group * ATOM
        tma.store(staging[coord.row_group, 0, 0], panels(Y, scheduler), corner)
        T.tma_store_arrive()


@T.macro
def await_store(thread: PrimExpr) -> None:
    """Hold the thread that began the last store until TMA has read it out of shared memory."""
    if thread == 0:
        T.tma_store_wait(0)
