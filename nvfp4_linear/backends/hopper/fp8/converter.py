"""X and W to FP8, as nvfp4_linear/fp8.py states, in one launch: first X's blocks, then W's.

Both come out in the order that is cheapest for bricks to leave and for the multiply to store:

    columns    within each 64, byte 16t + 4s + i holds column 16s + (2t, 2t + 1, 2t + 8, 2t + 9)[i]
    W's rows   within each 32, row 8i + 2t + j holds row 8t + 2i + j
"""

from collections.abc import Sequence

import tilelang.language as T
from tvm.tirx import Buffer, PrimExpr, PrimFunc

from nvfp4_linear.backends.cuda.compiler import E4M3_HEADER, prelude
from nvfp4_linear.backends.cuda.reduce import block_max, lanes_max
from nvfp4_linear.backends.cuda.tiling import WARPGROUP
from nvfp4_linear.backends.cuda.vectors import VECTOR, load_vector
from nvfp4_linear.backends.cuda.walk import once
from nvfp4_linear.backends.hopper.decode import OPERAND_SCALE, decode_slice
from nvfp4_linear.backends.hopper.kernel import HEADER
from nvfp4_linear.backends.hopper.layout import BRICK, BRICK_WORDS, CODE_WORDS
from nvfp4_linear.backends.hopper.tiling import SLICE, SLICES
from nvfp4_linear.format import E2M1_MAX, E4M3_MAX
from nvfp4_linear.fp8 import FP8_BLOCK, LEAST_LARGEST

THREADS = 256
_BRICKS = FP8_BLOCK // BRICK  # each way, in a block of weights
_BLOCK_SLICES = FP8_BLOCK // SLICE


def program(dtype: str, arch: str) -> PrimFunc:
    tokens, columns, bricks_down, bricks_across = T.dynamic("tokens, columns, height, width")
    padded_tokens, padded_columns, down, across = T.dynamic("pitch, padded, down, across")

    @T.prim_func
    def nvfp4_to_fp8(
        X: T.Tensor((tokens, columns), dtype),
        W: T.Tensor((bricks_down, bricks_across, BRICK_WORDS), T.int32),
        X8: T.Tensor((tokens, padded_columns), T.uint8),
        XScales: T.Tensor((across, padded_tokens), T.float32),
        W8: T.Tensor((down, across, FP8_BLOCK, FP8_BLOCK), T.uint8),
        WScales: T.Tensor((down, across), T.float32),
    ) -> None:
        x_blocks = T.ceildiv(tokens * across, THREADS // _BLOCK_SLICES)
        headers = prelude(HEADER, E4M3_HEADER)
        with T.Kernel(x_blocks + down * across, threads=THREADS, prelude=headers) as block:
            T.annotate_min_blocks_per_sm(6)  # to keep enough loads in flight
            T.pdl_sync()
            T.pdl_trigger()
            if block < x_blocks:
                convert_tokens(block, X, X8, XScales)
            else:
                convert_weights(*divide(block - x_blocks, across), W, W8, WScales)

    return nvfp4_to_fp8


@T.macro
def divide(a: PrimExpr, b: PrimExpr) -> tuple[PrimExpr, PrimExpr]:
    """The quotient and the remainder, worked out once and in 32 bits."""
    quotient = once(T.truncdiv(a, b))
    remainder = once(a - quotient * b)
    return quotient, remainder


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
        swap[thread // 4 * 16 + 4 * t + thread % 4] = _to_e4m3(quartet, factor)
    T.sync_warp()
    words = T.alloc_local((4,), T.uint32)
    for i in T.vectorized(4):
        words[i] = swap[thread * 4 + i]
    if token < X.shape[0]:
        T.stg128(X8[token, column], words[T.Ramp(0, 1, 4)])
        if thread % _BLOCK_SLICES == 0:
            XScales[across, token] = largest / E4M3_MAX


@T.macro
def convert_weights(
    down: PrimExpr, across: PrimExpr, W: Buffer, W8: Buffer, WScales: Buffer
) -> None:
    """A warpgroup takes two bricks side by side, and a thread its own words of them."""
    group, thread = T.get_thread_binding() // WARPGROUP, T.get_thread_binding() % WARPGROUP
    codes, scales = (
        T.alloc_local((_BRICKS, SLICES), T.uint32),
        T.alloc_local((_BRICKS, 2), T.uint32),
    )
    for b in T.unroll(_BRICKS):
        row, column = down * _BRICKS + group, across * _BRICKS + b
        is_there = row < W.shape[0] and column < W.shape[1]
        codes[b, T.Ramp(0, 1, SLICES)] = T.ldg128(W[row, column, thread * SLICES], is_there)
        scales[b, T.Ramp(0, 1, 2)] = T.ldg64(W[row, column, CODE_WORDS + thread // 4 * 2], is_there)
    own_largest = T.alloc_var(T.int32, init=0)
    for i in T.unroll(_BRICKS * 2):  # the four threads that share a word look at a byte each
        word = T.reinterpret(scales[i // 2, i % 2], T.int32)
        own_largest = T.max(own_largest, word >> thread % 4 * 8 & 0xFF)

    # A held scale is 2^(byte / 8 - 22) times its mantissa, and 448 has the last mantissa but one.
    lift = T.reinterpret(127 + 30 - (block_max(own_largest, THREADS) + 1 >> 3) << 23, T.float32)
    if T.get_thread_binding() == 0:
        WScales[down, across] = E2M1_MAX / lift
    factor = lift * (OPERAND_SCALE / E2M1_MAX)

    pairs, words = T.alloc_local((4,), T.uint32), T.alloc_local((2 * SLICES,), T.uint32)
    for b in T.unroll(_BRICKS):
        for s in T.unroll(SLICES):
            decode_slice(codes[b, s], scales[b, s // 2], s % 2, pairs, 0, "bfloat16")
            for r in T.unroll(2):
                quartet = (*_floats(pairs[r]), *_floats(pairs[r + 2]))
                words[r * SLICES + s] = _to_e4m3(quartet, factor)
        for r in T.unroll(2):
            held_row = _held_row(group * BRICK + thread // 4 * 2 + r)
            byte = b * BRICK + thread % 4 * 16
            T.stg128(W8[down, across, held_row, byte], words[T.Ramp(r * SLICES, 1, SLICES)])


def _held_row(row: PrimExpr) -> PrimExpr:
    return row // 32 * 32 + row // 2 % 4 * 8 + row // 8 % 4 * 2 + row % 2


def _floats(pair: PrimExpr) -> tuple[PrimExpr, PrimExpr]:
    """Two bfloat16s, the low one first."""
    return T.reinterpret(pair << 16, T.float32), T.reinterpret(pair >> 16 << 16, T.float32)


def _to_e4m3(quartet: Sequence[PrimExpr], factor: PrimExpr) -> PrimExpr:
    return T.call_pure_extern("uint32", "nvfp4::to_e4m3", *(value * factor for value in quartet))
