"""Activations to FP8, as nvfp4_linear/fp8.py states, after a residual add and RMSNorm or alone.

`lanes` threads take a token, find its largest value, and round it. A token that does not fit their
registers is taken in spans, and read twice. Rows are padded with zeros. For WGMMA, each 64 columns
come out as its threads' weights lie:

    byte 16u + 4t + i    holds column    16t + 4u + i

For experts, `Rows` [items, copies] says where in the sorted buffer each item goes, or has -1.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import tilelang.language as T
from tvm.tirx import Buffer, PrimExpr, PrimFunc

from nvfp4_linear.backends.cuda.compiler import (
    E4M3_HEADER,
    admit_next_kernel,
    await_inputs,
    prelude,
)
from nvfp4_linear.backends.cuda.fp8 import SPREAD_BLOCKS, THREADS, VECTORS
from nvfp4_linear.backends.cuda.intrinsics import (
    VECTOR,
    lanes_max,
    lanes_sum,
    narrow,
    once,
    pair_type,
    widen,
)
from nvfp4_linear.backends.cuda.norm import Norm, inverse_rms
from nvfp4_linear.backends.cuda.tiling import WARP
from nvfp4_linear.format import E4M3_MAX
from nvfp4_linear.fp8 import MIN_AMAX

_SM_WORDS = (228 << 10) // 4  # of Hopper's shared memory


class Share(NamedTuple):
    """A thread's vectors of a token lie at `first`, `first + stride` and so on."""

    row: PrimExpr  # -1 if it has none
    first: PrimExpr
    stride: PrimExpr


def program(has_norm: bool, is_spread: bool, for_wgmma: bool, dtype: str, arch: str) -> PrimFunc:
    x_rows, columns, rows, padded = T.dynamic("x_rows, columns, rows, padded")
    mapped, copies, counters, added, width = T.dynamic("mapped, copies, counters, added, width")
    vectors = VECTORS[has_norm]
    # Blocks that start while the kernel before ends would crowd onto the first SMs to come free.
    # Asking for shared memory spreads them.
    scratch_words = _SM_WORDS // (SPREAD_BLOCKS + 1) if is_spread else THREADS // WARP

    @T.prim_func
    def nvfp4_to_fp8(
        X: T.Tensor((x_rows, columns), dtype),
        X8: T.Tensor((rows, padded), T.uint8),
        TokenScale: T.Tensor((rows, 1), T.float32),
        items: T.int32,
        lanes_log2: T.int32,
        Rows: T.Tensor((mapped, copies), T.int32),
        has_rows: T.int32,
        x_is_sorted: T.int32,
        is_for_experts: T.int32,
        Zeroed: T.Tensor((counters,), T.int32),  # for the multiply to count in
        Residual: T.Tensor((added, width), dtype),
        NormWeight: T.Tensor((width,), dtype),
        NewResidual: T.Tensor((added, width), dtype),
        eps: T.float32,
    ) -> None:
        blocks = ((items << lanes_log2) + THREADS - 1) // THREADS
        with T.Kernel(blocks, threads=THREADS, prelude=prelude(E4M3_HEADER)) as block:
            T.annotate_min_blocks_per_sm(4)
            thread, lanes = T.get_thread_binding(), once(1 << lanes_log2)
            # Backwards: L2 still has the last tokens, and the multiply starts with the first.
            item = once((blocks - 1 - block) * (THREADS >> lanes_log2) + (thread >> lanes_log2))
            row, first = once(T.Select(item < items, item, -1)), once((thread & lanes - 1) * VECTOR)
            share = Share(row, first, lanes * VECTOR)
            values = T.alloc_local((vectors, 4), T.uint32)
            maxima = T.alloc_shared((scratch_words,), T.int32)
            # An experts' multiply reads the routing as soon as it starts, so it must start later.
            if is_for_experts == 0:
                admit_next_kernel(arch)
            await_inputs(arch)
            admit_next_kernel(arch)

            if block == 0:
                for i in T.unroll(thread, counters, THREADS, unroll_factor=1):
                    Zeroed[i] = 0
            if x_is_sorted != 0 and row >= 0:
                row = Rows[item, 0]
            load(X, share, values)
            if has_norm:
                add_norm(Norm(Residual, NormWeight, NewResidual, eps), share, lanes, values)
            reduce = partial(token_reduce, lanes=lanes, reduce=lanes_max, of_warps=maxima)
            store = partial(store_token, X8, TokenScale, for_wgmma)
            scatter = partial(store_copies, store, Rows, has_rows, item)
            round_token(X, share, values, X8, reduce, scatter, for_wgmma, not has_norm)

    return nvfp4_to_fp8


@T.macro
def round_token(
    X: Buffer,
    share: Share,
    values: Buffer,  # the token's first span of columns
    X8: Buffer,
    reduce: Callable[[PrimExpr], PrimExpr],  # to the largest of the token's lanes
    store: Callable[[Share, Buffer, PrimExpr], None],  # a span's bytes, and the scale
    for_wgmma: bool = True,
    may_go_on: bool = True,  # beyond that span. All spans but the last are then read twice
) -> None:
    first, span = once(share.first), share.stride * values.shape[0]
    moving, padded, dtype = share._replace(first=first), X8.shape[1], X.dtype
    largest = once(find_amax(values, dtype))  # as an integer, NaN is the largest
    if may_go_on:
        while _start(first, span) + span < padded:
            first += span
            load(X, moving, values)
            largest = T.max(largest, find_amax(values, dtype))
    least = T.reinterpret(T.float32(MIN_AMAX), T.int32)
    amax = T.reinterpret(T.max(reduce(largest), least), T.float32)

    factor = T.alloc_var(T.float32, init=E4M3_MAX / amax)
    scale = T.alloc_var(T.float32, init=amax / E4M3_MAX)
    while _start(first, span) >= 0:
        start = once(_start(first, span))
        round_values(values, factor, start, share.stride, padded, dtype, for_wgmma)
        store(moving, values, scale)
        first -= span
        if may_go_on and first >= 0:
            load(X, moving, values)


def _start(column: PrimExpr, span: PrimExpr) -> PrimExpr:
    """Of its span. The shuffle shows the compiler that the warp agrees on it."""
    return T.shfl_sync(column, 0) & -span


@T.macro
def load(X: Buffer, share: Share, values: Buffer) -> None:
    """Zeros outside X."""
    end = once(T.Select(share.row >= 0, X.shape[1], 0))
    for v in T.unroll(values.shape[0]):
        column = once(share.first + v * share.stride)
        values[v, T.Ramp(0, 1, 4)] = T.ldg128(X[share.row, column], column < end)


@T.macro
def add_norm(norm: Norm, share: Share, lanes: PrimExpr, values: Buffer) -> None:
    """Step.ADD_NORM, in place."""
    vectors, dtype, columns = values.shape[0], norm.Weight.dtype, norm.Weight.shape[0]
    residuals, weights = (T.alloc_local((vectors, 4), T.uint32) for _ in (0, 1))
    load(norm.Residual, share, residuals)
    load(T.view(norm.Weight, (1, columns)), share._replace(row=T.int32(0)), weights)
    squares = T.alloc_var(T.float32, init=0)
    for v in T.unroll(vectors):
        if v * share.stride < columns:
            for i in T.unroll(4):
                (a, b), (c, d) = widen(values[v, i], dtype), widen(residuals[v, i], dtype)
                values[v, i] = narrow(a + c, b + d, dtype)
                low, high = widen(values[v, i], dtype)
                squares += low * low + high * high
            column = once(share.first + v * share.stride)
            is_there = share.row >= 0 and column < columns
            T.stg128(norm.NewResidual[share.row, column], values[v, T.Ramp(0, 1, 4)], is_there)
    factor = T.alloc_var(T.float32)
    sums = T.alloc_shared((THREADS // WARP,), T.float32, scope="shared")
    factor = inverse_rms(token_reduce(squares, lanes, lanes_sum, sums), columns, norm.eps)
    for v in T.unroll(vectors):
        if v * share.stride < columns:
            for i in T.unroll(4):
                (a, b), (c, d) = widen(values[v, i], dtype), widen(weights[v, i], dtype)
                values[v, i] = narrow(a * factor * c, b * factor * d, dtype)


@T.macro
def find_amax(values: Buffer, dtype: str) -> PrimExpr:
    """The float32 bits of the largest magnitude."""
    largest = T.alloc_var(T.uint32, init=0)
    for v in T.unroll(values.shape[0]):
        for i in T.unroll(4):
            largest = T.call_pure_extern(
                "uint32", f"nvfp4::amax_pair<{pair_type(dtype)}>", largest, values[v, i]
            )
    low, high = widen(largest & 0x7FFF7FFF, dtype)
    return T.max(T.reinterpret(low, T.int32), T.reinterpret(high, T.int32))


@T.macro
def token_reduce(
    value: PrimExpr, lanes: PrimExpr, reduce: Callable[[PrimExpr, int], PrimExpr], of_warps: Buffer
) -> PrimExpr:
    """Over a token's lanes. The whole block must call it."""
    thread, warps = T.get_thread_binding(), THREADS // WARP
    of_warp = reduce(value, WARP)
    if thread % WARP == 0:
        of_warps[thread // WARP] = of_warp
    T.sync_threads()
    other = thread % warps
    has_same_token = (other * WARP ^ thread) < lanes
    return reduce(T.Select(has_same_token, of_warps[other], T.cast(0, value.dtype)), warps)


@T.macro
def round_values(
    values: Buffer,
    factor: PrimExpr,
    start: PrimExpr,
    stride: PrimExpr,
    end: PrimExpr,
    dtype: str,
    for_wgmma: bool,
) -> None:
    """Into a vector's first two words. WGMMA's order swaps one with the lane two away."""
    is_odd = T.get_thread_binding() & 2 != 0
    words = T.alloc_local((3,), T.uint32)
    for v in T.unroll(values.shape[0]):
        if start + v * stride < end:
            for half in T.unroll(2):
                four = *widen(values[v, 2 * half], dtype), *widen(values[v, 2 * half + 1], dtype)
                scaled = (value * factor for value in four)
                words[half] = T.call_pure_extern("uint32", "nvfp4::to_e4m3", *scaled)
            if for_wgmma:
                words[2] = T.shfl_xor(T.Select(is_odd, words[0], words[1]), 2)
                values[v, 0] = T.Select(is_odd, words[2], words[0])
                values[v, 1] = T.Select(is_odd, words[1], words[2])
            else:
                values[v, 0], values[v, 1] = words[0], words[1]


@T.macro
def store_copies(
    store: Callable[..., None],
    Rows: Buffer,
    has_rows: PrimExpr,
    item: PrimExpr,
    share: Share,
    values: Buffer,
    scale: PrimExpr,
) -> None:
    for copy in T.unroll(T.Select(has_rows != 0, Rows.shape[1], 1), unroll_factor=1):
        row = once(T.if_then_else(has_rows != 0 and share.row >= 0, Rows[item, copy], share.row))
        store(row, share, values, scale)


@T.macro
def store_token(
    X8: Buffer,
    TokenScale: Buffer,
    for_wgmma: bool,
    row: PrimExpr,
    share: Share,
    values: Buffer,
    scale: PrimExpr,
) -> None:
    lane, end = T.get_thread_binding() % 8, once(T.Select(row >= 0, X8.shape[1], 0))
    first = once(share.first + (_wgmma_byte(lane) - lane * VECTOR if for_wgmma else 0))
    for v in T.unroll(values.shape[0]):
        byte = once(first + v * share.stride)
        T.stg64(X8[row, byte], values[v, T.Ramp(0, 1, 2)], byte < end)
    if row >= 0 and share.first == 0:
        TokenScale[row, 0] = scale


def _wgmma_byte(lane: PrimExpr) -> PrimExpr:
    """Where a lane's eight bytes go among the 64 that are drawn above, after its swap."""
    return lane % 2 * 32 + lane // 2 % 2 * 16 + lane // 4 * 8
