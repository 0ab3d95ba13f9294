"""The Hopper kernel: Y = X W^T x global scale + bias, for any M, N and K.

It computes Y^T = W X^T. The weights are WGMMA's register operand, so they are decoded in place and
never written back; the tokens are its flexible N, so a batch of 8 wastes nothing. Blocks are
persistent. In each, one warp loads and the others multiply:

    producer warp         for each piece, for each step:  TMA -> ring of stages          pipeline.py
    consumer warpgroups   for each piece, for each step:  read, decode, WGMMA            decode.py
                          then add the tile's parts, scale and store                     epilogue.py

A piece is a tile, or a run of its steps; schedule.py says which a block takes.
"""

from pathlib import Path

import tilelang
import tilelang.language as T
from tvm.tirx import Buffer, PrimFunc

from nvfp4_linear.backends.hopper import epilogue
from nvfp4_linear.backends.hopper.layout import BRICK_WORDS
from nvfp4_linear.backends.hopper.pipeline import Ring, alloc_ring, multiply_piece, produce
from nvfp4_linear.backends.hopper.schedule import Schedule
from nvfp4_linear.backends.hopper.tiling import WARP, Place, Tiling
from nvfp4_linear.backends.hopper.walk import Walk, find_piece, start_walk

PRELUDE = Path(__file__).with_suffix(".cuh").read_text()

# The roles, the barriers and the bounds are all explicit here.
_PASSES_OFF = (
    tilelang.PassConfigKey.TL_DISABLE_WARP_SPECIALIZED,
    tilelang.PassConfigKey.TL_DISABLE_THREAD_STORAGE_SYNC,
    tilelang.PassConfigKey.TL_DISABLE_SAFE_MEMORY_ACCESS,
    tilelang.PassConfigKey.TL_DISABLE_SHARED_MEMORY_REUSE,
    tilelang.PassConfigKey.TL_DISABLE_LOOP_UNSWITCHING,
)


def compile_for_hopper(function: PrimFunc) -> tilelang.JITKernel:
    return tilelang.JITKernel(
        function,
        target={"kind": "cuda", "arch": "sm_90a"},
        execution_backend="tvm_ffi",
        pass_configs=dict.fromkeys(_PASSES_OFF, True),
    )


def program(tiling: Tiling, dtype: str) -> PrimFunc:
    tokens, columns, rows = T.dynamic("tokens"), T.dynamic("columns"), T.dynamic("rows")
    bricks_down, bricks_across = T.dynamic("bricks_down"), T.dynamic("bricks_across")
    scale_count, bias_count, slots = (T.dynamic(name) for name in ("scales", "biases", "slots"))

    @T.prim_func
    def nvfp4_linear(
        X: T.Tensor((tokens, columns), dtype),
        W: T.Tensor((bricks_down, bricks_across, BRICK_WORDS), T.int32),
        Scale: T.Tensor((scale_count,), T.float32),
        Bias: T.Tensor((bias_count,), dtype),
        Y: T.Tensor((tokens, rows), dtype),
        Slots: T.Tensor((slots, *tiling.slot_shape), T.float32),
        tile_tokens: T.int32,
        workers: T.int32,
        shared_tiles: T.int32,
        span: T.int32,
        share: T.int32,
    ) -> None:
        with T.Kernel(workers, threads=tiling.threads, prelude=PRELUDE) as block:
            ring = alloc_ring(tiling, dtype)
            schedule = Schedule(workers, shared_tiles, span, share)
            walk = start_walk(
                tiling, schedule, block, tokens, tile_tokens, bricks_down, bricks_across
            )
            thread = T.get_thread_binding()
            warp = T.alloc_var(T.int32, init=T.shfl_sync(thread // WARP, 0))

            if warp >= tiling.consumers // WARP:
                if tiling.lends_registers:
                    T.dec_max_nreg(tiling.producer_registers)
                if warp == tiling.consumers // WARP:
                    produce(tiling, ring, walk, X, W, thread % WARP)
            else:
                if tiling.lends_registers:
                    T.inc_max_nreg(tiling.consumer_registers)
                consume(tiling, ring, walk, Place.of(tiling, warp, thread), Scale, Bias, Y, Slots)

    return nvfp4_linear


@T.macro
def consume(
    tiling: Tiling,
    ring: Ring,
    walk: Walk,
    place: Place,
    Scale: Buffer,
    Bias: Buffer,
    Y: Buffer,
    Slots: Buffer,
) -> None:
    sums = T.alloc_local((tiling.sums,), T.float32)
    stage = T.alloc_var(T.int32, init=0)
    phase = T.alloc_var(T.int32, init=0)
    for index in T.serial(walk.pieces):
        piece = find_piece(tiling, walk, index)
        if index == 0:
            T.pdl_sync()
        terms = epilogue.load_row_terms(piece, place, Scale, Bias)
        multiply_piece(tiling, ring, piece, place, sums, stage, phase)
        if tiling.k_groups > 1:
            epilogue.sum_k_groups(tiling, place, sums)
        if place.k_group == 0:
            if piece.first_step > 0:
                epilogue.send_sums(tiling, place, sums, Slots, walk.worker)
            else:
                epilogue.collect_sums(
                    tiling, place, sums, Slots, walk.worker + 1, piece.later_pieces
                )
                epilogue.store_tile(tiling, walk, piece, place, sums, terms, Y)
    epilogue.await_store(place)
