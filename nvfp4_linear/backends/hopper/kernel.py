"""The Hopper kernel: Y = X W^T x global scale + bias, for any M, N and K.

It computes Y^T = W X^T. The weights are WGMMA's register operand, so they are decoded in place and
never written back; the tokens are its flexible N, so a batch of 8 wastes nothing. Blocks are
persistent. In each, one warp loads and the others multiply:

    producer warp         for each piece, for each step:  TMA -> ring of stages          pipeline.py
    consumer warpgroups   for each piece, for each step:  read, decode, WGMMA            decode.py
                          then add the tile's parts, scale and store                     epilogue.py

A piece is a tile, or a run of its steps; cuda/schedule.py says which a block takes.
"""

from functools import partial
from pathlib import Path

import tilelang.language as T
from tvm.tirx import Buffer, PrimFunc

from nvfp4_linear.backends.cuda.compiler import prelude
from nvfp4_linear.backends.cuda.pipeline import alloc_pipeline, start_state
from nvfp4_linear.backends.cuda.schedule import Schedule
from nvfp4_linear.backends.cuda.scheduler import TileScheduler, get_work, make_scheduler
from nvfp4_linear.backends.cuda.split_k import reduce_and_store
from nvfp4_linear.backends.cuda.tiling import WARP
from nvfp4_linear.backends.hopper import epilogue
from nvfp4_linear.backends.hopper.layout import ATOM_WORDS
from nvfp4_linear.backends.hopper.pipeline import Stages, alloc_stages, mainloop, produce
from nvfp4_linear.backends.hopper.tiling import HopperCoord, HopperTiling

HEADER = Path(__file__).with_suffix(".cuh")
PRELUDE = prelude(HEADER)


def program(tiling: HopperTiling, dtype: str, arch: str) -> PrimFunc:
    tokens, columns, rows, down, across = T.dynamic("tokens, columns, rows, down, across")
    scales, biases, groups, partials, watched = T.dynamic(
        "scales, biases, groups, partials, watched"
    )

    @T.prim_func
    def nvfp4_linear(
        X: T.Tensor((tokens, columns), dtype),
        W: T.Tensor((down, across, ATOM_WORDS), T.int32),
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
            stages = alloc_stages(tiling, alloc_pipeline(tiling, 1, Stalled), dtype)
            schedule = Schedule(workers, split_tiles, span, share)
            scheduler = make_scheduler(
                tiling, arch, schedule, block, tile_tokens, columns, Y, Groups
            )
            thread = T.get_thread_binding()
            warp = T.alloc_var(T.int32, init=T.shfl_sync(thread // WARP, 0))
            T.sync_threads()

            if warp >= tiling.consumers // WARP:
                if tiling.lends_registers:
                    T.dec_max_nreg(tiling.producer_registers)
                if warp == tiling.consumers // WARP:
                    produce(tiling, stages, scheduler, X, W, thread % WARP)
            else:
                if tiling.lends_registers:
                    T.inc_max_nreg(tiling.consumer_registers)
                coord = HopperCoord.of(tiling, warp, thread)
                consume(tiling, stages, scheduler, coord, Scale, Bias, Y, Partials)

    return nvfp4_linear


@T.macro
def consume(
    tiling: HopperTiling,
    stages: Stages,
    scheduler: TileScheduler,
    coord: HopperCoord,
    Scale: Buffer,
    Bias: Buffer,
    Y: Buffer,
    Partials: Buffer,
) -> None:
    acc = T.alloc_local((tiling.acc_size,), T.float32)
    state = start_state(is_producer=False)
    for index in T.serial(scheduler.work_count):
        work = get_work(tiling, scheduler, index)
        if index == 0:
            T.pdl_sync()
        terms = epilogue.load_row_terms(scheduler, work, coord, Scale, Bias)
        mainloop(tiling, stages, state, work, coord, acc)
        store = partial(epilogue.store_tile, tiling, scheduler, work, coord, acc, terms, Y)
        reduce_and_store(tiling, stages.pipeline, scheduler, work, coord, acc, Partials, store)
    epilogue.await_store(coord.thread)
