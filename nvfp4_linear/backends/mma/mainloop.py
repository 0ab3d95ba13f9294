"""What the `mma` and `sm120` kernels share: the producers' loop and the consumers'.

Each kernel supplies its own `load_stage` and `multiply_stage`.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import tilelang.language as T
from tvm.tirx import Buffer, BufferLoad, PrimExpr

from nvfp4_linear.backends.cuda.compiler import admit_next_kernel, await_inputs, call
from nvfp4_linear.backends.cuda.intrinsics import once, thread_anew
from nvfp4_linear.backends.cuda.pipeline import (
    Pipeline,
    PipelineState,
    advance,
    await_phase,
    consumer_release,
    consumer_try_wait,
    consumer_wait,
    producer_acquire,
    start_state,
)
from nvfp4_linear.backends.cuda.scheduler import TileScheduler, WorkTile, get_work
from nvfp4_linear.backends.cuda.split_k import reduce_and_store, reduce_k_groups
from nvfp4_linear.backends.cuda.tiling import WARPGROUP
from nvfp4_linear.backends.mma.epilogue import Output, alloc_row_terms, load_row_terms, store_tile
from nvfp4_linear.backends.mma.tiling import WarpCoord, WarpTiling

ACCESS_HEADER = Path(__file__).with_name("access.cuh")

LoadStage = Callable[[PrimExpr, PrimExpr], None]  # (stage, K tile)
StartLoader = Callable[[WorkTile], LoadStage]
MultiplyStage = Callable[[PrimExpr, Any, Buffer], None]  # (stage, operands, accumulator)
LoadAndMultiply = Callable[[WorkTile, Any, Buffer], None]  # (work tile, operands, accumulator)


def load_shared(target: BufferLoad, address: PrimExpr, size: int) -> PrimExpr:
    return call(f"load_shared<{size}>", T.access_ptr(target, "w", max(size // 4, 1)), address)


@T.macro
def produce(
    tiling: WarpTiling,
    arch: str,
    pipeline: Pipeline,
    scheduler: TileScheduler,
    start_loader: StartLoader,
    threads: int,  # of the producers' warpgroup that have work
) -> None:
    if tiling.lends_registers(arch):
        T.dec_max_nreg(tiling.producer_registers)
    if T.get_thread_binding() < tiling.threads - WARPGROUP + threads:
        state = start_state(is_producer=True)
        for index in T.serial(scheduler.work_count):
            work = get_work(tiling, scheduler, index)
            load = start_loader(work)
            if index == 0:
                await_inputs(arch)
                admit_next_kernel(arch)
            for k_tile in T.unroll(work.k_begin, work.k_end, unroll_factor=1):
                producer_acquire(pipeline, state)
                load(state.stage, k_tile)
                advance(pipeline, state)


@T.macro
def consume(
    tiling: WarpTiling,
    arch: str,
    pipeline: Pipeline,
    scheduler: TileScheduler,
    locate: Callable[[WarpCoord], Any],  # a lane's operands in shared memory
    multiply_stage: MultiplyStage,
    output: Output,
    Partials: Buffer,
    load_and_multiply: LoadAndMultiply | None = None,  # the main loop, if there are no producers
    order: Pipeline | None = None,
) -> None:
    """With `order`, two groups of consumers play ping-pong: they take every other work tile.

    One starts its main loop when the other has ended its own, so that each epilogue is hidden.
    That order also keeps a group from waiting for a stage more than one phase ahead.
    """
    if tiling.lends_registers(arch):
        T.inc_max_nreg(tiling.consumer_registers)
    coord = coord_of(tiling, T.get_thread_binding())
    acc = T.alloc_local((tiling.acc_size,), T.float32)
    terms = alloc_row_terms(tiling, output)
    state = start_state(is_producer=False)
    await_inputs(arch)
    if not tiling.has_producers:
        admit_next_kernel(arch)
    for index in T.serial(scheduler.work_count):
        work = get_work(tiling, scheduler, index)
        if order is not None and index % 2 != T.get_thread_binding() // tiling.consumers:
            skip(pipeline, state, work.k_end - work.k_begin)
        else:
            if not tiling.is_large:
                load_row_terms(tiling, scheduler, work, coord, output, terms)
            for i in T.unroll(tiling.acc_size):
                acc[i] = 0
            # Anew for each tile, or it would take registers from the epilogue.
            operands = locate(coord_of(tiling, thread_anew()))
            if order is not None:
                # Phases 1, 0, 0, 1, 1 and so on. A new barrier counts as having ended phase 1.
                await_phase(order, order.empty(index % 2), (index + 3) // 2 % 2)
            if load_and_multiply is None or tiling.has_producers:
                mainloop(pipeline, state, coord.lane, multiply_stage, work, operands, acc)
            else:
                load_and_multiply(work, operands, acc)
            if order is not None:
                consumer_release(order, (index + 1) % 2, coord.lane)
            anew = coord_of(tiling, thread_anew()) if tiling.is_large else coord
            if tiling.is_large and tiling.has_producers:
                load_row_terms(tiling, scheduler, work, anew, output, terms)
            store = partial(store_tile, tiling, scheduler, work, anew, acc, output, terms)
            if tiling.k_groups > 1:
                reduce_in_rounds(tiling, anew, acc)
            reduced = replace(tiling, k_groups=1)
            reduce_and_store(reduced, pipeline, scheduler, work, anew, acc, Partials, store)


@T.macro
def mainloop(
    pipeline: Pipeline,
    state: PipelineState,
    lane: PrimExpr,
    multiply_stage: MultiplyStage,
    work: WorkTile,
    operands: Any,
    acc: Buffer,
) -> None:
    """In runs that go on for as long as the next stage is full."""
    k_tile = once(work.k_begin)
    while k_tile < work.k_end:
        consumer_wait(pipeline, state)
        is_full = T.alloc_var(T.bool, init=True)
        while is_full and k_tile < work.k_end:
            multiply_stage(state.stage, operands, acc)
            T.sync_warp()
            consumer_release(pipeline, state.stage, lane)
            advance(pipeline, state)
            is_full = consumer_try_wait(pipeline, state)  # ptxas puts MMAs after it
            k_tile += 1


@T.macro
def reduce_in_rounds(tiling: WarpTiling, coord: WarpCoord, acc: Buffer) -> None:
    """Add up the K groups a part of the tile at a time, which leaves more room for stages."""
    narrow = replace(tiling, block_m=tiling.block_m // tiling.reduction_rounds)
    part = T.alloc_local((narrow.acc_size,), T.float32)
    for turn in T.unroll(tiling.reduction_rounds):
        for i in T.unroll(narrow.acc_size):
            part[i] = acc[turn * narrow.acc_size + i]
        reduce_k_groups(narrow, coord, part)
        for i in T.unroll(narrow.acc_size):
            acc[turn * narrow.acc_size + i] = part[i]


@T.macro
def skip(pipeline: Pipeline, state: PipelineState, k_tiles: PrimExpr) -> None:
    """Advance past K tiles that other consumers take."""
    ahead = once(state.stage + k_tiles)
    state.registers[0] = ahead % pipeline.stages
    state.registers[1] ^= ahead // pipeline.stages % 2


def coord_of(tiling: WarpTiling, thread: PrimExpr) -> WarpCoord:
    is_ping_pong = tiling.threads > tiling.consumers + WARPGROUP
    return WarpCoord.of(tiling, thread % tiling.consumers if is_ping_pong else thread)
