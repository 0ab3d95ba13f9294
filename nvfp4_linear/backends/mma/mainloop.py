"""What the `mma` and `sm120` kernels share: the producer's loop, the consumers', and the epilogue.

Each kernel supplies its own `load_stage` and `multiply_stage`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import tilelang.language as T
from tvm.tirx import Buffer, PrimExpr

from nvfp4_linear.backends.cuda.compiler import admit_next_kernel, await_inputs
from nvfp4_linear.backends.cuda.intrinsics import once
from nvfp4_linear.backends.cuda.pipeline import (
    Pipeline,
    PipelineState,
    advance,
    await_phase,
    consumer_release,
    consumer_wait,
    producer_acquire,
    start_state,
)
from nvfp4_linear.backends.cuda.scheduler import TileScheduler, WorkTile, get_work, row_terms
from nvfp4_linear.backends.cuda.split_k import reduce_and_store
from nvfp4_linear.backends.cuda.tiling import WARPGROUP
from nvfp4_linear.backends.mma.layout import ATOM_WORDS, STRIP, code_word, scale_word
from nvfp4_linear.backends.mma.tiling import MMA_TOKENS, WarpCoord, WarpTiling, acc_offset


@dataclass(frozen=True)
class Words:
    codes: Buffer  # [strip, the lane's four words]
    scales: Buffer  # [strip, r]


@T.macro
def read_atoms(
    stages: Buffer, stage: PrimExpr, first: PrimExpr, strips: int, atom: PrimExpr, lane: PrimExpr
) -> Words:
    """Of one `atom` in each of `strips` strips, from the `first` on."""
    codes, scales = T.alloc_local((strips, 4), T.int32), T.alloc_local((strips, 2), T.int32)
    for s in T.unroll(strips):
        for i in T.vectorized(4):
            codes[s, i] = stages[stage, first + s, atom * ATOM_WORDS + code_word(lane) + i]
        for r in T.vectorized(2):
            scales[s, r] = stages[stage, first + s, atom * ATOM_WORDS + scale_word(lane, r)]
    return Words(codes, scales)


@dataclass(frozen=True)
class Output:
    """Y = accumulator x `token_scale(token)` x Scale + Bias."""

    token_scale: Callable[[PrimExpr], PrimExpr]
    Scale: Buffer
    Bias: Buffer
    Y: Buffer


@T.macro
def produce(
    tiling: WarpTiling,
    arch: str,
    pipeline: Pipeline,
    scheduler: TileScheduler,
    load_stage: Callable[[PrimExpr, WorkTile, PrimExpr], None],  # (stage, work, K tile)
    threads: int,  # of the producers' warpgroup that have work
) -> None:
    if tiling.lends_registers(arch):
        T.dec_max_nreg(tiling.producer_registers)
    if T.get_thread_binding() < tiling.threads - WARPGROUP + threads:
        state = start_state(is_producer=True)
        await_inputs(arch)
        admit_next_kernel(arch)
        for index in T.serial(scheduler.work_count):
            work = get_work(tiling, scheduler, index)
            for k_tile in T.unroll(work.k_begin, work.k_end, unroll_factor=1):
                producer_acquire(pipeline, state)
                load_stage(state.stage, work, k_tile)
                advance(pipeline, state)


@T.macro
def consume(
    tiling: WarpTiling,
    arch: str,
    pipeline: Pipeline,
    scheduler: TileScheduler,
    multiply_stage: Callable[[PrimExpr, Any, Buffer], None],  # (stage, coord, accumulator)
    output: Output,
    Partials: Buffer,
    locate: Callable[[WarpCoord], Any] | None = None,  # what `multiply_stage` gets for `coord`
    turns: Pipeline | None = None,
) -> None:
    """With `turns`, two groups of consumers play ping-pong: they take every other work tile.

    One starts its main loop when the other has ended its own, so that each epilogue is hidden.
    That order also keeps a group from waiting for a stage more than one phase ahead.
    """
    if tiling.lends_registers(arch):
        T.inc_max_nreg(tiling.consumer_registers)
    coord = coord_of(tiling, T.get_thread_binding())
    acc = T.alloc_local((tiling.acc_size,), T.float32)
    scales = T.alloc_local((tiling.strips, 2), T.float32)
    biases = T.alloc_local((tiling.strips, 2), output.Bias.dtype)
    state = start_state(is_producer=False)
    await_inputs(arch)
    for index in T.serial(scheduler.work_count):
        work = get_work(tiling, scheduler, index)
        if turns is not None and index % 2 != T.get_thread_binding() // tiling.consumers:
            skip(pipeline, state, work.k_end - work.k_begin)
        else:
            if not tiling.is_large:
                load_row_terms(tiling, scheduler, work, coord, output, scales, biases)
            for i in T.unroll(tiling.acc_size):
                acc[i] = 0
            # Anew for each tile, or it would take registers from the epilogue.
            located = coord if locate is None else locate(coord_anew(tiling))
            if turns is not None:  # a new barrier counts as having ended phase 1
                await_phase(turns, turns.empty(index % 2), (index + 3) // 2 % 2)
            for _ in T.unroll(work.k_begin, work.k_end, unroll_factor=1):
                consumer_wait(pipeline, state)
                multiply_stage(state.stage, located, acc)
                T.sync_warp()
                consumer_release(pipeline, state.stage, coord.lane)
                advance(pipeline, state)
            if turns is not None:
                consumer_release(turns, (index + 1) % 2, coord.lane)
            late = coord_anew(tiling) if tiling.is_large else coord
            store = partial(store_tile, tiling, scheduler, work, late, acc, scales, biases, output)
            reduce_and_store(tiling, pipeline, scheduler, work, late, acc, Partials, store)


@T.macro
def skip(pipeline: Pipeline, state: PipelineState, k_tiles: PrimExpr) -> None:
    """Advance past K tiles that other consumers take."""
    ahead = once(state.stage + k_tiles)
    state.registers[0] = ahead % pipeline.stages
    state.registers[1] ^= ahead // pipeline.stages % 2


def coord_of(tiling: WarpTiling, thread: PrimExpr) -> WarpCoord:
    is_ping_pong = tiling.threads > tiling.consumers + WARPGROUP
    return WarpCoord.of(tiling, thread % tiling.consumers if is_ping_pong else thread)


@T.macro
def coord_anew(tiling: WarpTiling) -> WarpCoord:
    """For after the main loop, which has no registers to hold the epilogue's addresses."""
    thread = once(T.call_extern("int32", "nvfp4::thread_anew"))
    return coord_of(tiling, thread)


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
    scales: Buffer,
    biases: Buffer,
) -> None:
    """Best before the main loop, which hides the wait; a large tile has no registers for that."""
    for s in T.unroll(tiling.strips):
        for r in T.unroll(2):
            row = work.expert * scheduler.rows + work.row + _first_row(coord, s) + r
            scales[s, r], biases[s, r] = row_terms(row, output.Scale, output.Bias)


@T.macro
def store_tile(
    tiling: WarpTiling,
    scheduler: TileScheduler,
    work: WorkTile,
    coord: WarpCoord,
    acc: Buffer,
    scales: Buffer,
    biases: Buffer,
    output: Output,
) -> None:
    """Straight from registers: eight lanes fill a whole sector of 32 bytes."""
    if tiling.is_large:
        load_row_terms(tiling, scheduler, work, coord, output, scales, biases)
    pair = T.alloc_local((2,), output.Y.dtype)
    token_scale = T.alloc_var(T.float32)
    end = T.min(work.token + scheduler.tile_tokens, output.Y.shape[0])
    for frag in T.unroll(tiling.token_frags):
        for j in T.unroll(2):
            token = work.token + (coord.frag + frag) * MMA_TOKENS + coord.lane % 4 * 2 + j
            token_scale = output.token_scale(T.min(token, end - 1))
            for s in T.unroll(tiling.strips):
                for r in T.unroll(2):
                    product = acc[acc_offset(tiling, s, frag) + 2 * r + j] * scales[s, r]
                    pair[r] = product * token_scale + T.cast(biases[s, r], T.float32)
                row = work.row + _first_row(coord, s)
                if token < end and row < scheduler.rows:
                    T.stg32(output.Y[token, row], T.view(pair, (1,), T.uint32)[0])
