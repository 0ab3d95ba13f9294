"""The FP8 kernel: Y = X W^T x global scale + bias, from the operands that converter.py leaves.

producer warp         for each piece, for each step:  TMA -> ring of stages          pipeline.py
consumer warpgroups   for each piece, for each step:  WGMMA, promote
                      then add the tile's parts, scale and store                     epilogue.py
"""

import tilelang.language as T
from tvm.tirx import PrimExpr, PrimFunc

from nvfp4_linear.backends.cuda.exchange import gather_sums, holds_total
from nvfp4_linear.backends.cuda.ring import (
    alloc_ring,
    start_cursor,
)
from nvfp4_linear.backends.cuda.schedule import Schedule
from nvfp4_linear.backends.cuda.tiling import WARP
from nvfp4_linear.backends.cuda.walk import find_piece, start_walk
from nvfp4_linear.backends.hopper.epilogue import await_store
from nvfp4_linear.backends.hopper.fp8 import epilogue
from nvfp4_linear.backends.hopper.fp8.pipeline import (
    Operands,
    alloc_stages,
    multiply_piece,
    pass_turn,
    produce,
)
from nvfp4_linear.backends.hopper.fp8.tiling import (
    CONSUMER_REGISTERS,
    PRODUCER_REGISTERS,
    FP8Place,
    FP8Tiling,
)
from nvfp4_linear.backends.hopper.kernel import PRELUDE
from nvfp4_linear.fp8 import FP8_BLOCK


def program(tiling: FP8Tiling, dtype: str, arch: str) -> PrimFunc:
    tokens, pitch, columns, rows, down, across = T.dynamic(
        "tokens, pitch, columns, rows, down, across"
    )
    scales, biases, groups, slots, watched = T.dynamic("scales, biases, groups, slots, watched")

    @T.prim_func
    def nvfp4_fp8(
        X: T.Tensor((tokens, columns), T.uint8),
        XScales: T.Tensor((across, pitch), T.float32),
        W: T.Tensor((down, across, FP8_BLOCK, FP8_BLOCK), T.uint8),
        WScales: T.Tensor((down, across), T.float32),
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
        with _grid(tiling, workers) as block:
            ring, stages = alloc_ring(tiling, 1, Stalled), alloc_stages(tiling)
            schedule = Schedule(workers, shared_tiles, span, share)
            walk = start_walk(tiling, arch, schedule, block, tile_tokens, columns, Y, Groups)
            warp = T.alloc_var(T.int32, init=T.shfl_sync(T.get_thread_binding() // WARP, 0))
            rank = block % tiling.cluster
            T.pdl_sync()
            if warp >= tiling.consumers // WARP:
                T.dec_max_nreg(PRODUCER_REGISTERS)
                if warp == tiling.consumers // WARP:
                    T.pdl_trigger()
                    produce(tiling, ring, stages, walk, rank, Operands(X, XScales, W))
            else:
                T.inc_max_nreg(CONSUMER_REGISTERS)
                place = FP8Place.of(tiling, rank, warp, T.get_thread_binding())
                sums = T.alloc_local((tiling.sums,), T.float32)
                cursor = start_cursor(is_producer=False)
                if place.group == 1:
                    pass_turn(tiling, place)
                for index in T.serial(walk.pieces):
                    piece = find_piece(tiling, walk, index)
                    terms = epilogue.load_row_terms(walk, piece, place, Scale, Bias)
                    multiply_piece(tiling, ring, stages, cursor, piece, place, WScales, sums)
                    gather_sums(tiling, ring, walk, piece, place, sums, Slots)
                    if holds_total(piece, place):
                        epilogue.store_tile(tiling, piece, place, sums, terms, Y)
                await_store(place.thread)

    return nvfp4_fp8


def _grid(tiling: FP8Tiling, workers: PrimExpr) -> T.KernelLaunchFrame:
    options = {"threads": tiling.threads, "prelude": PRELUDE}
    if tiling.cluster == 1:
        return T.Kernel(workers, **options)
    return T.ClusterKernel(workers * tiling.cluster, cluster_dims=tiling.cluster, **options)
