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
from nvfp4_linear.backends.cuda.exchange import finish_piece
from nvfp4_linear.backends.cuda.ring import alloc_ring, start_cursor
from nvfp4_linear.backends.cuda.schedule import Schedule
from nvfp4_linear.backends.cuda.tiling import WARP
from nvfp4_linear.backends.cuda.walk import Walk, find_piece, start_walk
from nvfp4_linear.backends.hopper import epilogue
from nvfp4_linear.backends.hopper.layout import BRICK_WORDS
from nvfp4_linear.backends.hopper.pipeline import Stages, alloc_stages, multiply_piece, produce
from nvfp4_linear.backends.hopper.tiling import HopperPlace, HopperTiling

HEADER = Path(__file__).with_suffix(".cuh")
PRELUDE = prelude(HEADER)


def program(tiling: HopperTiling, dtype: str, arch: str) -> PrimFunc:
    tokens, columns, rows, down, across = T.dynamic("tokens, columns, rows, down, across")
    scales, biases, groups, slots, watched = T.dynamic("scales, biases, groups, slots, watched")

    @T.prim_func
    def nvfp4_linear(
        X: T.Tensor((tokens, columns), dtype),
        W: T.Tensor((down, across, BRICK_WORDS), T.int32),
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
            stages = alloc_stages(tiling, alloc_ring(tiling, 1, Stalled), dtype)
            schedule = Schedule(workers, shared_tiles, span, share)
            walk = start_walk(tiling, arch, schedule, block, tile_tokens, columns, Y, Groups)
            thread = T.get_thread_binding()
            warp = T.alloc_var(T.int32, init=T.shfl_sync(thread // WARP, 0))
            T.sync_threads()

            if warp >= tiling.consumers // WARP:
                if tiling.lends_registers:
                    T.dec_max_nreg(tiling.producer_registers)
                if warp == tiling.consumers // WARP:
                    produce(tiling, stages, walk, X, W, thread % WARP)
            else:
                if tiling.lends_registers:
                    T.inc_max_nreg(tiling.consumer_registers)
                place = HopperPlace.of(tiling, warp, thread)
                consume(tiling, stages, walk, place, Scale, Bias, Y, Slots)

    return nvfp4_linear


@T.macro
def consume(
    tiling: HopperTiling,
    stages: Stages,
    walk: Walk,
    place: HopperPlace,
    Scale: Buffer,
    Bias: Buffer,
    Y: Buffer,
    Slots: Buffer,
) -> None:
    sums = T.alloc_local((tiling.sums,), T.float32)
    cursor = start_cursor(is_producer=False)
    for index in T.serial(walk.pieces):
        piece = find_piece(tiling, walk, index)
        if index == 0:
            T.pdl_sync()
        terms = epilogue.load_row_terms(walk, piece, place, Scale, Bias)
        multiply_piece(tiling, stages, cursor, piece, place, sums)
        store = partial(epilogue.store_tile, tiling, walk, piece, place, sums, terms, Y)
        finish_piece(tiling, stages.ring, walk, piece, place, sums, Slots, store)
    epilogue.await_store(place.thread)
