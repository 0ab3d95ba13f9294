"""Activations to FP8, as nvfp4_linear/fp8.py states, after any prologue that is fused in.

`lanes` threads take a token, and hold it in registers from finding its largest value to rounding
it. Each 64 columns come out in the order that layout.py's FP8 atoms need:

    byte 16u + 4t + i    holds column    16t + 4u + i

For experts, `Rows` [items, copies] says where in the sorted buffer each item goes, or has -1.
"""

import tilelang.language as T
from tvm.tirx import Buffer, PrimExpr, PrimFunc

from nvfp4_linear.backends.cuda.intrinsics import VECTOR, lanes_max, lanes_sum, once, store_vector
from nvfp4_linear.backends.cuda.tiling import WARP
from nvfp4_linear.backends.hopper.epilogue import Gate, Norm
from nvfp4_linear.backends.hopper.kernel import PRELUDE, prefetch_strips
from nvfp4_linear.backends.hopper.layout import ATOM_WORDS
from nvfp4_linear.backends.hopper.tiling import QUANTIZER_THREADS as THREADS
from nvfp4_linear.backends.hopper.tiling import QUANTIZER_VECTORS as VECTORS
from nvfp4_linear.format import E4M3_MAX
from nvfp4_linear.fp8 import MIN_AMAX
from nvfp4_linear.fusion import Step


def program(prologue: str, dtype: str, arch: str) -> PrimFunc:
    step = Step[prologue]
    x_rows, x_columns, rows, padded = T.dynamic("x_rows, x_columns, rows, padded")
    mapped, copies, added, width = T.dynamic("mapped, copies, added, width")
    down, across = T.dynamic("down, across")

    @T.prim_func
    def nvfp4_to_fp8(
        X: T.Tensor((x_rows, x_columns), dtype),
        X8: T.Tensor((rows, padded), T.uint8),
        TokenScale: T.Tensor((rows, 1), T.float32),
        items: T.int32,
        lanes_log2: T.int32,
        Rows: T.Tensor((mapped, copies), T.int32),
        has_rows: T.int32,
        x_is_sorted: T.int32,
        Residual: T.Tensor((added, width), dtype),
        NormWeight: T.Tensor((width,), dtype),
        NewResidual: T.Tensor((added, width), dtype),
        eps: T.float32,
        gate_limit: T.float32,
        up_limit: T.float32,
        linear: T.float32,
        cubic: T.float32,
        offset: T.float32,
        Upcoming: T.Tensor((down, across, ATOM_WORDS), T.int32),
        upcoming_atoms: T.int32,
    ) -> None:
        blocks = T.ceildiv(items, THREADS >> lanes_log2)
        with T.Kernel(blocks, threads=THREADS, prelude=PRELUDE) as block:
            T.annotate_min_blocks_per_sm(3 if step == Step.NONE else 2)
            thread, lanes = T.get_thread_binding(), 1 << lanes_log2
            gate = Gate(gate_limit, up_limit, linear, cubic, offset)
            item = once(block * (THREADS >> lanes_log2) + (thread >> lanes_log2))
            first, stride = (thread & lanes - 1) * VECTOR, lanes * VECTOR
            rounds = once(T.truncdiv(padded - 1, stride * VECTORS) + 1)
            values = T.alloc_local((VECTORS, VECTOR), dtype)
            if thread < WARP:
                prefetch_strips(Upcoming, upcoming_atoms, thread * blocks + block, WARP * blocks)
            T.pdl_sync()
            T.pdl_trigger()

            row = once(T.Select(item < items, item, -1))
            if x_is_sorted != 0 and row >= 0:
                row = Rows[item, 0]
            amax_bits = once(0)  # as an integer, NaN is the largest
            for turn in T.serial(rounds):
                column = turn * VECTORS * stride + first
                if step == Step.ADD_NORM:
                    norm = Norm(Residual, NormWeight, NewResidual, eps)
                    load_normed(X, norm, row, column, stride, lanes, values)
                else:
                    load_values(step, X, gate, row, column, stride, values)
                amax_bits = T.max(amax_bits, find_amax(values))
            least = T.reinterpret(T.float32(MIN_AMAX), T.int32)
            amax = T.reinterpret(T.max(token_reduce(amax_bits, lanes, "max"), least), T.float32)

            factor = T.alloc_var(T.float32, init=E4M3_MAX / amax)
            words = T.alloc_local((VECTORS, 2), T.uint32)
            for turn in T.serial(rounds):
                column = (rounds - 1 - turn) * VECTORS * stride + first
                if step != Step.ADD_NORM and turn > 0:  # registers held only the last round
                    load_values(step, X, gate, row, column, stride, values)
                round_values(values, factor, words)
                for copy in T.serial(T.Select(row < 0, 0, T.Select(has_rows != 0, copies, 1))):
                    target = once(T.if_then_else(has_rows != 0, Rows[item, copy], item))
                    store_words(words, X8, target, column, stride)
                    if target >= 0 and column == 0:
                        TokenScale[target, 0] = amax / E4M3_MAX

    return nvfp4_to_fp8


@T.macro
def load_vectors(
    X: Buffer, row: PrimExpr, first: PrimExpr, stride: PrimExpr, end: PrimExpr, into: Buffer
) -> None:
    """Zeros from column `end` on, and for a row of -1."""
    words = T.view(into, (VECTORS, 4), T.uint32)
    for v in T.unroll(VECTORS):
        column = first + v * stride
        words[v, T.Ramp(0, 1, 4)] = T.ldg128(X[row, column], row >= 0 and column < end)


@T.macro
def load_values(
    step: Step,
    X: Buffer,
    gate: Gate,
    row: PrimExpr,
    first: PrimExpr,
    stride: PrimExpr,
    values: Buffer,
) -> None:
    columns = X.shape[1] // 2 if step == Step.ACTIVATE_INPUT else X.shape[1]
    load_vectors(X, row, first, stride, columns, values)
    if step == Step.ACTIVATE_INPUT:
        ups = T.alloc_local((VECTORS, VECTOR), X.dtype)
        load_vectors(X, row, columns + first, stride, 2 * columns, ups)
        for v in T.unroll(VECTORS):
            if first + v * stride < columns:
                for i in T.unroll(VECTOR):
                    values[v, i] = gate(_wide(values[v, i]), _wide(ups[v, i]))


@T.macro
def load_normed(
    X: Buffer,
    norm: Norm,
    row: PrimExpr,
    first: PrimExpr,
    stride: PrimExpr,
    lanes: PrimExpr,
    values: Buffer,
) -> None:
    """Step.ADD_NORM, of a token that fits one round."""
    columns = X.shape[1]
    others, h = T.alloc_local((VECTORS, VECTOR), X.dtype), T.alloc_local((VECTOR,), T.float32)
    load_vectors(X, row, first, stride, columns, values)
    load_vectors(norm.Residual, row, first, stride, columns, others)
    weights = T.alloc_local((VECTORS, VECTOR), X.dtype)
    load_vectors(T.view(norm.Weight, (1, norm.Weight.shape[0])), 0, first, stride, columns, weights)
    squares = T.alloc_var(T.float32, init=0)
    for v in T.unroll(VECTORS):
        for i in T.unroll(VECTOR):
            values[v, i] = _wide(values[v, i]) + _wide(others[v, i])
            h[i] = _wide(values[v, i])
            squares += h[i] * h[i]
        if row >= 0:
            store_vector(h, norm.NewResidual, row, first + v * stride)
    factor = T.alloc_var(T.float32)
    factor = T.rsqrt(token_reduce(squares, lanes, "sum") / columns + norm.eps)
    for v in T.unroll(VECTORS):
        for i in T.unroll(VECTOR):
            values[v, i] = _wide(values[v, i]) * factor * _wide(weights[v, i])


@T.macro
def find_amax(values: Buffer) -> PrimExpr:
    """The float32 bits of the largest magnitude."""
    pairs, largest = T.view(values, (VECTORS * 4,), T.uint32), T.alloc_var(T.uint32, init=0)
    for i in T.unroll(VECTORS * 4):
        largest = T.call_pure_extern("uint32", "__vmaxu2", largest, pairs[i] & 0x7FFF7FFF)
    bits = T.cast(T.max(largest >> 16, largest & 0xFFFF), T.uint16)
    return T.reinterpret(_wide(T.reinterpret(bits, values.dtype)), T.int32)


@T.macro
def token_reduce(value: PrimExpr, lanes: PrimExpr, kind: str) -> PrimExpr:
    """The "max" or the "sum" over a token's lanes. The whole block must call it."""
    reduce, thread = lanes_max if kind == "max" else lanes_sum, T.get_thread_binding()
    of_warps, warps = T.alloc_shared((THREADS // WARP,), value.dtype), THREADS // WARP
    of_warp = reduce(value, WARP)
    if thread % WARP == 0:
        of_warps[thread // WARP] = of_warp
    T.sync_threads()
    is_of_token = thread % warps * WARP ^ thread < lanes
    return reduce(T.Select(is_of_token, of_warps[thread % warps], T.cast(0, value.dtype)), warps)


@T.macro
def round_values(values: Buffer, factor: PrimExpr, words: Buffer) -> None:
    """Each lane then swaps a word with the one two further, to have eight neighbouring bytes."""
    is_odd = T.get_thread_binding() & 2 != 0
    for v in T.unroll(VECTORS):
        for half in T.unroll(2):
            four = (_wide(values[v, 4 * half + i]) * factor for i in (0, 1, 2, 3))
            words[v, half] = T.call_pure_extern("uint32", "nvfp4::to_e4m3", *four)
        other = T.alloc_var(T.uint32)
        other = T.shfl_xor(T.Select(is_odd, words[v, 0], words[v, 1]), 2)
        words[v, 0] = T.Select(is_odd, other, words[v, 0])
        words[v, 1] = T.Select(is_odd, words[v, 1], other)


@T.macro
def store_words(
    words: Buffer, X8: Buffer, row: PrimExpr, first: PrimExpr, stride: PrimExpr
) -> None:
    lane = T.get_thread_binding() % 8
    byte = first - lane * VECTOR + lane % 2 * 32 + lane // 2 % 2 * 16 + lane // 4 * 8
    for v in T.unroll(VECTORS):
        is_there = row >= 0 and byte + v * stride < X8.shape[1]
        T.stg64(X8[row, byte + v * stride], words[v, T.Ramp(0, 1, 2)], is_there)


def _wide(value: PrimExpr) -> PrimExpr:
    return T.cast(value, T.float32)
