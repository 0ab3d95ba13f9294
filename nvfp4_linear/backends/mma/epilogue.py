"""The epilogue of `mma` and `sm120`: scale a tile's sums, add the bias, and store them."""

from dataclasses import dataclass

import tilelang.language as T
from tvm.tirx import Buffer, PrimExpr

from nvfp4_linear.backends.cuda.compiler import call
from nvfp4_linear.backends.cuda.intrinsics import halvings, narrow, once
from nvfp4_linear.backends.cuda.scheduler import TileScheduler, WorkTile, row_terms
from nvfp4_linear.backends.mma.layout import STRIP
from nvfp4_linear.backends.mma.tiling import MMA_TOKENS, WarpCoord, WarpTiling, acc_offset


@dataclass(frozen=True)
class Output:
    """Y = accumulator x Scale / 2^Exponents x TokenScale x `gain` + Bias."""

    Y: Buffer
    Scale: Buffer
    Bias: Buffer
    gain: float = 1.0
    TokenScale: Buffer | None = None
    Exponents: Buffer | None = None  # of FP8's rows


@dataclass(frozen=True)
class RowTerms:
    """Each is [strip, r]."""

    scales: Buffer
    biases: Buffer
    exponents: Buffer


@T.macro
def alloc_row_terms(tiling: WarpTiling, output: Output) -> RowTerms:
    scales = T.alloc_local((tiling.strips, 2), T.float32)
    biases = T.alloc_local((tiling.strips, 2), output.Bias.dtype)
    exponents = T.alloc_local((tiling.strips, 2), T.int32)
    return RowTerms(scales, biases, exponents)


def _first_row(coord: WarpCoord, strip: PrimExpr) -> PrimExpr:
    """Of the two that a lane holds of one of its warp's strips."""
    return (coord.strip + strip) * STRIP + coord.lane // 4 * 2


@T.macro
def load_row_terms(
    tiling: WarpTiling,
    scheduler: TileScheduler,
    work: WorkTile,
    coord: WarpCoord,
    output: Output,
    terms: RowTerms,
) -> None:
    """As early as registers allow, to hide the wait.

    That is before the main loop in a small tile, and before the reduction in a large one. Without
    producers, it is only in `store_tile`.
    """
    for s in T.unroll(tiling.strips):
        for r in T.unroll(2):
            row = work.expert * scheduler.rows + work.row + _first_row(coord, s) + r
            terms.scales[s, r], terms.biases[s, r] = row_terms(row, output.Scale, output.Bias)
            if output.Exponents is not None:
                last = output.Exponents.shape[0] - 1
                terms.exponents[s, r] = output.Exponents[T.min(row, last), 0]


@T.macro
def store_tile(
    tiling: WarpTiling,
    scheduler: TileScheduler,
    work: WorkTile,
    coord: WarpCoord,
    acc: Buffer,
    output: Output,
    terms: RowTerms,
) -> None:
    """Straight from registers: eight lanes fill a whole sector of 32 bytes."""
    if not tiling.has_producers:
        load_row_terms(tiling, scheduler, work, coord, output, terms)
    if output.Exponents is not None:
        for s in T.unroll(tiling.strips):
            for r in T.unroll(2):
                terms.scales[s, r] *= halvings(terms.exponents[s, r])
    Y, lane_token = output.Y, coord.frag * MMA_TOKENS + coord.lane % 4 * 2
    token, row = once(work.token + lane_token), once(work.row + _first_row(coord, 0))
    tokens_left = once(scheduler.token_count(work) - lane_token)
    # Without the shuffle, its multiples would be worked out early, and held through the main loop.
    stride = once(T.shfl_sync(Y.shape[1] * 2, 0))
    factor, pair = T.alloc_var(T.float32, init=output.gain), T.alloc_local((2,), T.float32)
    for frag in T.unroll(tiling.token_frags):
        for j in T.unroll(2):
            ahead = frag * MMA_TOKENS + j
            if output.TokenScale is not None:
                factor = output.TokenScale[token + T.min(ahead, tokens_left - 1)] * output.gain
            for s in T.unroll(tiling.strips):
                for r in T.unroll(2):
                    product = acc[acc_offset(tiling, s, frag) + 2 * r + j] * terms.scales[s, r]
                    pair[r] = product * factor + T.cast(terms.biases[s, r], T.float32)
                call(
                    "store_word",
                    *(T.access_ptr(Y[token, row], "w"), T.int64(ahead) * stride, s * STRIP * 2),
                    narrow(pair[0], pair[1], Y.dtype),
                    T.And(ahead < tokens_left, row + s * STRIP < scheduler.rows),
                )
