"""The largest, or the running sum, of values that several threads hold."""

import tilelang.language as T
from tvm.tirx import PrimExpr

from nvfp4_linear.backends.cuda.tiling import WARP


@T.macro
def lanes_max(value: PrimExpr, lanes: int) -> PrimExpr:
    """Over each run of `lanes` lanes, a power of two. The whole warp must call it."""
    largest = T.alloc_var(value.dtype, init=value)
    for level in T.unroll(lanes.bit_length() - 1):
        largest = T.max(largest, T.shfl_xor(largest, 1 << level))
    return largest


@T.macro
def block_max(value: PrimExpr, threads: int) -> PrimExpr:
    """Over a block, all of whose threads must call it."""
    of_warps = T.alloc_shared((threads // WARP,), value.dtype)
    thread = T.get_thread_binding()
    of_warp = lanes_max(value, WARP)
    if thread % WARP == 0:
        of_warps[thread // WARP] = of_warp
    T.sync_threads()
    return lanes_max(of_warps[thread % (threads // WARP)], threads // WARP)


@T.macro
def warp_running_sum(value: PrimExpr) -> PrimExpr:
    """Of the lanes up to and with this one. The whole warp must call it."""
    total = T.alloc_var(value.dtype, init=value)
    for level in T.unroll(WARP.bit_length() - 1):
        before = T.shfl_up(total, 1 << level)
        if T.get_thread_binding() % WARP >= 1 << level:
            total += before
    return total


@T.macro
def block_running_sum(value: PrimExpr, threads: int) -> PrimExpr:
    """Of the threads up to and with this one. All must call it."""
    of_warps = T.alloc_shared((threads // WARP,), value.dtype)
    warp, lane = T.get_thread_binding() // WARP, T.get_thread_binding() % WARP
    in_warp = warp_running_sum(value)
    if lane == WARP - 1:
        of_warps[warp] = in_warp
    T.sync_threads()
    earlier_warps = warp_running_sum(T.if_then_else(lane < warp, of_warps[lane], 0))
    before = T.alloc_var(value.dtype, init=T.shfl_sync(earlier_warps, WARP - 1))
    return before + in_warp
