"""The FP8 kernel: Y = X W^T x global scale + bias, from the operands that converter.py begins.

three warps           convert the rest of W to FP8, in global memory                 supply.py
producer warp         for each piece, for each step:  TMA -> ring of stages          pipeline.py
consumer warpgroups   for each piece, for each step:  WGMMA, promote
                      then add the tile's parts, scale and store                     epilogue.py
"""

from functools import partial
from pathlib import Path

import tilelang.language as T
from tvm.tirx import Buffer, PrimFunc

from nvfp4_linear.backends.cuda.compiler import E4M3_HEADER, prelude
from nvfp4_linear.backends.cuda.exchange import finish_piece
from nvfp4_linear.backends.cuda.ring import alloc_ring, start_cursor
from nvfp4_linear.backends.cuda.schedule import Schedule
from nvfp4_linear.backends.cuda.tiling import WARP
from nvfp4_linear.backends.cuda.walk import Walk, find_piece, start_walk
from nvfp4_linear.backends.hopper.epilogue import await_store
from nvfp4_linear.backends.hopper.fp8.epilogue import load_row_terms, store_tile
from nvfp4_linear.backends.hopper.fp8.pipeline import (
    Stages,
    alloc_stages,
    multiply_piece,
    pass_turn,
    produce,
)
from nvfp4_linear.backends.hopper.fp8.supply import supply_weights
from nvfp4_linear.backends.hopper.fp8.tiling import (
    CONSUMER_REGISTERS,
    PRODUCER_REGISTERS,
    FP8Place,
    FP8Tiling,
)
from nvfp4_linear.backends.hopper.fp8.weights import Weights
from nvfp4_linear.backends.hopper.kernel import HEADER
from nvfp4_linear.backends.hopper.layout import BRICK_WORDS
from nvfp4_linear.fp8 import FP8_BLOCK

PRELUDE = prelude(HEADER, E4M3_HEADER, Path(__file__).with_suffix(".cuh"))


def program(tiling: FP8Tiling, dtype: str, arch: str) -> PrimFunc:
    tokens, pitch, columns, rows = T.dynamic("tokens, pitch, columns, rows")
    height, width, down, across, counters = T.dynamic("height, width, down, across, counters")
    scales, biases, groups, slots, watched = T.dynamic("scales, biases, groups, slots, watched")

    @T.prim_func
    def nvfp4_fp8(
        X8: T.Tensor((pitch, columns), T.uint8),
        XScales: T.Tensor((across, pitch), T.float32),
        W: T.Tensor((height, width, BRICK_WORDS), T.int32),
        W8: T.Tensor((down, across, FP8_BLOCK, FP8_BLOCK), T.uint8),
        WScales: T.Tensor((down, across), T.float32),
        Progress: T.Tensor((counters,), T.int32),
        Scale: T.Tensor((scales,), T.float32),
        Bias: T.Tensor((biases,), dtype),
        Y: T.Tensor((tokens, rows), dtype),
        Groups: T.Tensor((groups,), T.int32),
        Slots: T.Tensor((slots, *tiling.slot_shape), T.float32),
        Stalled: T.Tensor((watched,), T.int32),
        tile_tokens: T.int32,
        workers: T.int32,
        shared_tiles: T.int32,
        span: T.int32,
        share: T.int32,
    ) -> None:
        with T.Kernel(workers, threads=tiling.threads, prelude=PRELUDE) as block:
            stages = alloc_stages(tiling, alloc_ring(tiling, 1, Stalled))
            w = Weights(W, W8, WScales)
            schedule = Schedule(workers, shared_tiles, span, share)
            walk = start_walk(tiling, arch, schedule, block, tile_tokens, columns, Y, Groups)
            thread = T.get_thread_binding()
            warp = T.alloc_var(T.int32, init=T.shfl_sync(thread // WARP, 0))
            T.sync_threads()
            T.pdl_sync()

            if warp >= tiling.consumers // WARP:
                T.dec_max_nreg(PRODUCER_REGISTERS)
                if warp == tiling.consumers // WARP:
                    T.pdl_trigger()
                    produce(tiling, stages, walk, X8, XScales, w, Progress)
                else:
                    supply_weights(Progress, w)
            else:
                T.inc_max_nreg(CONSUMER_REGISTERS)
                place = FP8Place.of(tiling, warp, thread)
                consume(tiling, stages, walk, place, WScales, Scale, Bias, Y, Slots)

    return nvfp4_fp8


@T.macro
def consume(
    tiling: FP8Tiling,
    stages: Stages,
    walk: Walk,
    place: FP8Place,
    WScales: Buffer,
    Scale: Buffer,
    Bias: Buffer,
    Y: Buffer,
    Slots: Buffer,
) -> None:
    sums = T.alloc_local((tiling.sums,), T.float32)
    cursor = start_cursor(is_producer=False)
    if place.group == 1:
        pass_turn(tiling, place)
    for index in T.serial(walk.pieces):
        piece = find_piece(tiling, walk, index)
        terms = load_row_terms(walk, piece, place, Scale, Bias)
        multiply_piece(tiling, stages, cursor, piece, place, WScales, sums)
        store = partial(store_tile, tiling, piece, place, sums, terms, Y)
        finish_piece(tiling, stages.ring, walk, piece, place, sums, Slots, store)
    await_store(place.thread)
