"""The loops of a kernel whose warps issue their own MMAs, around its own loads and multiplies."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import tilelang.language as T
from tvm.tirx import Buffer, PrimExpr

from nvfp4_linear.backends.cuda.compiler import admit_next_kernel, await_inputs
from nvfp4_linear.backends.cuda.exchange import finish_piece
from nvfp4_linear.backends.cuda.ring import (
    Ring,
    advance,
    await_empty,
    await_full,
    release,
    start_cursor,
)
from nvfp4_linear.backends.cuda.walk import Piece, Walk, find_piece, once, row_terms
from nvfp4_linear.backends.mma.layout import STRIP
from nvfp4_linear.backends.mma.tiling import OCTET, WarpPlace, WarpTiling, first_sum


@dataclass(frozen=True)
class Output:
    """Y = sums x `token_scale(token)` x Scale + Bias."""

    token_scale: Callable[[PrimExpr], PrimExpr]
    Scale: Buffer
    Bias: Buffer
    Y: Buffer


@T.macro
def produce(
    tiling: WarpTiling,
    arch: str,
    ring: Ring,
    walk: Walk,
    load_stage: Callable[[PrimExpr, Piece, PrimExpr], None],  # given a stage, a piece and a step
    threads: int,  # of the producers' warpgroup that have work
) -> None:
    if tiling.lends_registers(arch):
        T.dec_max_nreg(tiling.producer_registers)
    if T.get_thread_binding() < tiling.consumers + threads:
        cursor = start_cursor(is_producer=True)
        await_inputs(arch)
        admit_next_kernel(arch)
        for index in T.serial(walk.pieces):
            piece = find_piece(tiling, walk, index)
            for step in T.unroll(piece.first_step, piece.end_step, unroll_factor=1):
                await_empty(ring, cursor)
                load_stage(cursor.stage, piece, step)
                advance(ring, cursor)


@T.macro
def consume(
    tiling: WarpTiling,
    arch: str,
    ring: Ring,
    walk: Walk,
    multiply_stage: Callable[[PrimExpr, WarpPlace, Buffer], None],  # adds a stage to the sums
    output: Output,
    Slots: Buffer,
) -> None:
    if tiling.lends_registers(arch):
        T.inc_max_nreg(tiling.consumer_registers)
    place = WarpPlace.of(tiling, T.get_thread_binding())
    sums = T.alloc_local((tiling.sums,), T.float32)
    scales = T.alloc_local((tiling.strips, 2), T.float32)
    biases = T.alloc_local((tiling.strips, 2), output.Bias.dtype)
    cursor = start_cursor(is_producer=False)
    await_inputs(arch)
    for index in T.serial(walk.pieces):
        piece = find_piece(tiling, walk, index)
        if not tiling.is_large:
            load_row_terms(tiling, walk, piece, place, output, scales, biases)
        for i in T.unroll(tiling.sums):
            sums[i] = 0
        for _ in T.unroll(piece.first_step, piece.end_step, unroll_factor=1):
            await_full(ring, cursor)
            multiply_stage(cursor.stage, place, sums)
            T.sync_warp()
            release(ring, cursor.stage, place.lane)
            advance(ring, cursor)
        late = place_anew(tiling) if tiling.is_large else place
        store = partial(store_tile, tiling, walk, piece, late, sums, scales, biases, output)
        finish_piece(tiling, ring, walk, piece, late, sums, Slots, store)


@T.macro
def place_anew(tiling: WarpTiling) -> WarpPlace:
    """For after the main loop, which has no registers to hold the epilogue's addresses."""
    thread = once(T.call_extern("int32", "nvfp4::thread_anew"))
    return WarpPlace.of(tiling, thread)


def _first_row(place: WarpPlace, strip: PrimExpr) -> PrimExpr:
    """Of the two that a lane holds of one of its warp's strips."""
    return (place.strip + strip) * STRIP + place.lane // 4 * 2


@T.macro
def load_row_terms(
    tiling: WarpTiling,
    walk: Walk,
    piece: Piece,
    place: WarpPlace,
    output: Output,
    scales: Buffer,
    biases: Buffer,
) -> None:
    """Best before the main loop, which hides the wait; a large tile has no registers for that."""
    for s in T.unroll(tiling.strips):
        for r in T.unroll(2):
            row = _first_row(place, s) + r
            scales[s, r], biases[s, r] = row_terms(walk, piece, row, output.Scale, output.Bias)


@T.macro
def store_tile(
    tiling: WarpTiling,
    walk: Walk,
    piece: Piece,
    place: WarpPlace,
    sums: Buffer,
    scales: Buffer,
    biases: Buffer,
    output: Output,
) -> None:
    """Straight from registers: eight lanes fill a whole sector of 32 bytes."""
    if tiling.is_large:
        load_row_terms(tiling, walk, piece, place, output, scales, biases)
    pair = T.alloc_local((2,), output.Y.dtype)
    token_scale = T.alloc_var(T.float32)
    end = T.min(piece.token + walk.tile_tokens, output.Y.shape[0])
    for octet in T.unroll(tiling.octets):
        for j in T.unroll(2):
            token = piece.token + (place.octet + octet) * OCTET + place.lane % 4 * 2 + j
            token_scale = output.token_scale(T.min(token, end - 1))
            for s in T.unroll(tiling.strips):
                for r in T.unroll(2):
                    product = sums[first_sum(tiling, s, octet) + 2 * r + j] * scales[s, r]
                    pair[r] = product * token_scale + T.cast(biases[s, r], T.float32)
                row = piece.row + _first_row(place, s)
                if token < end and row < walk.rows:
                    T.stg32(output.Y[token, row], T.view(pair, (1,), T.uint32)[0])
