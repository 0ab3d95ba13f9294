"""The `mma` kernel: Y = X W^T x global scale + bias with 16-bit activations, from Ampere on.

It computes Y^T = W X^T, so that a batch of 8 fills an MMA. Blocks are persistent:

    producer warpgroup    for each piece, for each step:  cp.async -> ring of stages     pipeline.py
    consumer warps        for each piece, for each step:  read, decode, mma.sync         decode.py
                          then add the tile's parts, scale and store                     roles.py
"""

from functools import partial
from pathlib import Path

import tilelang.language as T
from tvm.tirx import PrimFunc

from nvfp4_linear.backends.cuda.compiler import call, prelude
from nvfp4_linear.backends.cuda.ring import alloc_ring
from nvfp4_linear.backends.cuda.schedule import Schedule
from nvfp4_linear.backends.cuda.tiling import WARPGROUP
from nvfp4_linear.backends.cuda.walk import start_walk
from nvfp4_linear.backends.mma.decode import OPERAND_SCALE
from nvfp4_linear.backends.mma.layout import BRICK_WORDS
from nvfp4_linear.backends.mma.pipeline import alloc_stages, load_stage, multiply_stage
from nvfp4_linear.backends.mma.roles import Output, consume, produce
from nvfp4_linear.backends.mma.tiling import WarpTiling

PRELUDE = prelude(Path(__file__).with_suffix(".cuh"))


def program(tiling: WarpTiling, dtype: str, arch: str) -> PrimFunc:
    tokens, columns, rows, down, across = T.dynamic("tokens, columns, rows, down, across")
    scales, biases, groups, slots, watched = T.dynamic("scales, biases, groups, slots, watched")

    @T.prim_func
    def nvfp4_mma(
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
            ring = alloc_ring(tiling, WARPGROUP, Stalled)
            stages = alloc_stages(tiling, ring, dtype)
            schedule = Schedule(workers, shared_tiles, span, share)
            walk = start_walk(tiling, arch, schedule, block, tile_tokens, columns, Y, Groups)
            T.sync_threads()
            if T.get_thread_binding() >= tiling.consumers:
                load = partial(load_stage, tiling, stages, walk, X, W)
                produce(tiling, arch, ring, walk, load, WARPGROUP)
                call("await_copies")  # a thread must outlive its last arrival
            else:
                output = Output(lambda _: OPERAND_SCALE, Scale, Bias, Y)
                multiply = partial(multiply_stage, tiling, stages)
                consume(tiling, arch, ring, walk, multiply, output, Slots)

    return nvfp4_mma
