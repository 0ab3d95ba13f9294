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
from nvfp4_linear.backends.cuda.pipeline import alloc_pipeline, start_state
from nvfp4_linear.backends.cuda.schedule import Schedule
from nvfp4_linear.backends.cuda.scheduler import TileScheduler, get_work, make_scheduler
from nvfp4_linear.backends.cuda.split_k import reduce_and_store
from nvfp4_linear.backends.cuda.tiling import WARP
from nvfp4_linear.backends.hopper.epilogue import await_store
from nvfp4_linear.backends.hopper.fp8.epilogue import load_row_terms, store_tile
from nvfp4_linear.backends.hopper.fp8.pipeline import (
    Stages,
    alloc_stages,
    mainloop,
    pass_turn,
    produce,
)
from nvfp4_linear.backends.hopper.fp8.supply import supply_weights
from nvfp4_linear.backends.hopper.fp8.tiling import (
    CONSUMER_REGISTERS,
    PRODUCER_REGISTERS,
    FP8Coord,
    FP8Tiling,
)
from nvfp4_linear.backends.hopper.fp8.weights import Weights
from nvfp4_linear.backends.hopper.kernel import HEADER
from nvfp4_linear.backends.hopper.layout import ATOM_WORDS
from nvfp4_linear.fp8 import FP8_BLOCK

PRELUDE = prelude(HEADER, E4M3_HEADER, Path(__file__).with_suffix(".cuh"))


def program(tiling: FP8Tiling, dtype: str, arch: str) -> PrimFunc:
    tokens, pitch, columns, rows = T.dynamic("tokens, pitch, columns, rows")
    height, width, down, across, counters = T.dynamic("height, width, down, across, counters")
    scales, biases, groups, partials, watched = T.dynamic(
        "scales, biases, groups, partials, watched"
    )

    @T.prim_func
    def nvfp4_fp8(
        X8: T.Tensor((pitch, columns), T.uint8),
        XScales: T.Tensor((across, pitch), T.float32),
        W: T.Tensor((height, width, ATOM_WORDS), T.int32),
        W8: T.Tensor((down, across, FP8_BLOCK, FP8_BLOCK), T.uint8),
        WScales: T.Tensor((down, across), T.float32),
        Progress: T.Tensor((counters,), T.int32),
        Scale: T.Tensor((scales,), T.float32),
        Bias: T.Tensor((biases,), dtype),
        Y: T.Tensor((tokens, rows), dtype),
        Groups: T.Tensor((groups,), T.int32),
        Partials: T.Tensor((partials, *tiling.partials_shape), T.float32),
        Stalled: T.Tensor((watched,), T.int32),
        tile_tokens: T.int32,
        workers: T.int32,
        split_tiles: T.int32,
        span: T.int32,
        share: T.int32,
    ) -> None:
        with T.Kernel(workers, threads=tiling.threads, prelude=PRELUDE) as block:
            stages = alloc_stages(tiling, alloc_pipeline(tiling, 1, Stalled))
            w = Weights(W, W8, WScales)
            schedule = Schedule(workers, split_tiles, span, share)
            scheduler = make_scheduler(
                tiling, arch, schedule, block, tile_tokens, columns, Y, Groups
            )
            thread = T.get_thread_binding()
            warp = T.alloc_var(T.int32, init=T.shfl_sync(thread // WARP, 0))
            T.sync_threads()
            T.pdl_sync()

            if warp >= tiling.consumers // WARP:
                T.dec_max_nreg(PRODUCER_REGISTERS)
                if warp == tiling.consumers // WARP:
                    T.pdl_trigger()
                    produce(tiling, stages, scheduler, X8, XScales, w, Progress)
                else:
                    supply_weights(Progress, w)
            else:
                T.inc_max_nreg(CONSUMER_REGISTERS)
                coord = FP8Coord.of(tiling, warp, thread)
                consume(tiling, stages, scheduler, coord, WScales, Scale, Bias, Y, Partials)

    return nvfp4_fp8


@T.macro
def consume(
    tiling: FP8Tiling,
    stages: Stages,
    scheduler: TileScheduler,
    coord: FP8Coord,
    WScales: Buffer,
    Scale: Buffer,
    Bias: Buffer,
    Y: Buffer,
    Partials: Buffer,
) -> None:
    acc = T.alloc_local((tiling.acc_size,), T.float32)
    state = start_state(is_producer=False)
    if coord.group == 1:
        pass_turn(tiling, coord)
    for index in T.serial(scheduler.work_count):
        work = get_work(tiling, scheduler, index)
        terms = load_row_terms(scheduler, work, coord, Scale, Bias)
        mainloop(tiling, stages, state, work, coord, WScales, acc)
        store = partial(store_tile, tiling, work, coord, acc, terms, Y)
        reduce_and_store(tiling, stages.pipeline, scheduler, work, coord, acc, Partials, store)
    await_store(coord.thread)
