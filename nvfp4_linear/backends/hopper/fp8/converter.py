"""The launch before the FP8 multiply: W's first rows of blocks, and all of X, to FP8.

X's columns come out in the order of W's, which weights.py draws.
"""

import tilelang.language as T
from tvm.tirx import Buffer, PrimExpr, PrimFunc

from nvfp4_linear.backends.cuda.intrinsics import VECTOR, lanes_max, load_vector
from nvfp4_linear.backends.cuda.scheduler import divide
from nvfp4_linear.backends.cuda.tiling import WARP
from nvfp4_linear.backends.hopper.fp8.kernel import PRELUDE
from nvfp4_linear.backends.hopper.fp8.supply import start_progress
from nvfp4_linear.backends.hopper.fp8.weights import Weights, convert_block, to_e4m3
from nvfp4_linear.backends.hopper.layout import ATOM_WORDS
from nvfp4_linear.backends.hopper.tiling import SLICE
from nvfp4_linear.format import E4M3_MAX
from nvfp4_linear.fp8 import FP8_BLOCK, LEAST_LARGEST

THREADS = 128
_BLOCK_SLICES = FP8_BLOCK // SLICE


def program(dtype: str, arch: str) -> PrimFunc:
    tokens, pitch, columns, padded = T.dynamic("tokens, pitch, columns, padded")
    height, width, down, across, counters = T.dynamic("height, width, down, across, counters")

    @T.prim_func
    def nvfp4_to_fp8(
        X: T.Tensor((tokens, columns), dtype),
        X8: T.Tensor((pitch, padded), T.uint8),
        XScales: T.Tensor((across, pitch), T.float32),
        W: T.Tensor((height, width, ATOM_WORDS), T.int32),
        W8: T.Tensor((down, across, FP8_BLOCK, FP8_BLOCK), T.uint8),
        WScales: T.Tensor((down, across), T.float32),
        Progress: T.Tensor((counters,), T.int32),
        ready_rows: T.int32,
    ) -> None:
        for_w = ready_rows * across
        for_x = T.ceildiv(tokens * across, THREADS // _BLOCK_SLICES)
        with T.Kernel(for_w + for_x, threads=THREADS, prelude=PRELUDE) as block:
            T.annotate_min_blocks_per_sm(10)  # to keep enough loads in flight
            T.pdl_sync()
            T.pdl_trigger()
            w = Weights(W, W8, WScales)
            if block == 0:
                start_progress(Progress, w, ready_rows, THREADS)
            if block < for_w:
                convert_block(w, block, warps=THREADS // WARP)
            else:
                convert_tokens(block - for_w, X, X8, XScales)

    return nvfp4_to_fp8


@T.macro
def convert_tokens(block: PrimExpr, X: Buffer, X8: Buffer, XScales: Buffer) -> None:
    """A thread takes 16 columns, and eight threads share a scale."""
    thread = T.get_thread_binding()
    run = block * (THREADS // _BLOCK_SLICES) + thread // _BLOCK_SLICES
    token, across = divide(run, XScales.shape[0])
    column = across * FP8_BLOCK + thread % _BLOCK_SLICES * SLICE
    low, high = load_vector(X, token, column), load_vector(X, token, column + VECTOR)
    own_largest = T.alloc_var(T.float32, init=LEAST_LARGEST)
    for i in T.unroll(VECTOR):
        own_largest = T.max(own_largest, T.max(T.abs(low[i]), T.abs(high[i])))
    largest = lanes_max(own_largest, _BLOCK_SLICES)
    factor = E4M3_MAX / largest

    swap = T.alloc_shared((THREADS * 4,), T.uint32)  # each quad's 4 x 4 words are transposed
    for t in T.unroll(4):
        quartet = low[2 * t], low[2 * t + 1], high[2 * t], high[2 * t + 1]
        swap[thread // 4 * 16 + 4 * t + thread % 4] = to_e4m3(quartet, factor)
    T.sync_warp()
    words = T.alloc_local((4,), T.uint32)
    for i in T.vectorized(4):
        words[i] = swap[thread * 4 + i]
    if token < X.shape[0]:
        T.stg128(X8[token, column], words[T.Ramp(0, 1, 4)])
        if thread % _BLOCK_SLICES == 0:
            XScales[across, token] = largest / E4M3_MAX
