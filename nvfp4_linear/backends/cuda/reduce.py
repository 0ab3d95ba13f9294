"""The largest of the values that several threads hold."""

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
