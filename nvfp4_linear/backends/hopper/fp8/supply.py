"""Convert W inside the multiplying kernel, in warps that would be idle, ahead of the tiles.

The converter's launch does only the first rows of blocks, which the first wave of tiles needs.
`Progress` tells how far the rest is:

    Progress[0]           the next block that no warp has claimed
    Progress[1 + down]    how many blocks of that row are ready

Whichever warps are running claim blocks in order, so no tile waits for one that has no SM.
"""

import tilelang.language as T
from tvm.tirx import Buffer, PrimExpr

from nvfp4_linear.backends.cuda.compiler import call
from nvfp4_linear.backends.cuda.pipeline import Pipeline, watchdog
from nvfp4_linear.backends.cuda.tiling import WARP
from nvfp4_linear.backends.hopper.fp8.weights import Weights, convert_block


@T.macro
def start_progress(Progress: Buffer, w: Weights, ready_rows: PrimExpr, threads: int) -> None:
    """One thread block of the converter calls it."""
    down, across = w.scales.shape
    thread = T.get_thread_binding()
    if thread == 0:
        Progress[0] = ready_rows * across
    for row in T.serial(thread, down, threads):
        Progress[1 + row] = T.Select(row < ready_rows, across, 0)


@T.macro
def supply_weights(Progress: Buffer, w: Weights) -> None:
    block = T.alloc_var(T.int32)
    block = claim_block(Progress)
    while block < w.scales.shape[0] * w.scales.shape[1]:
        down = convert_block(w, block, warps=1)
        T.sync_warp()
        if T.get_thread_binding() % WARP == 0:
            call("count_up", T.access_ptr(Progress[1 + down], "rw"))
        block = claim_block(Progress)


@T.macro
def claim_block(Progress: Buffer) -> PrimExpr:
    block = T.alloc_var(T.int32, init=0)
    if T.get_thread_binding() % WARP == 0:
        block = T.atomic_add(Progress[0], 1, return_prev=True)
    return T.shfl_sync(block, 0)


def await_row(pipeline: Pipeline, Progress: Buffer, w: Weights, down: PrimExpr) -> PrimExpr:
    counter = T.access_ptr(Progress[1 + down], "r")
    return call("await_count", counter, w.scales.shape[1], *watchdog(pipeline))
