"""The SM120 kernel: Y = X W^T x token's scale x global scale + bias, with X and W both in NVFP4.

It computes Y^T = W X^T, from bricks that are already in the lanes' order: layout.py draws them,
and quantizer.py makes X's. Blocks are persistent:

    producer         for each piece, for each step:  TMA of codes and scales -> ring of stages
    consumer warps   for each piece, for each step:  read, block-scaled MMA
                     then add the tile's parts, scale and store                     mma/roles.py

For Hopper, which lacks the instruction, it is built with the software twin in twin.cuh.
"""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import tilelang.language as T
from tvm.tirx import Buffer, PrimExpr, PrimFunc

from nvfp4_linear.backends.cuda import tma
from nvfp4_linear.backends.cuda.compiler import call, prelude
from nvfp4_linear.backends.cuda.ring import Ring, alloc_ring, expect_bytes
from nvfp4_linear.backends.cuda.schedule import Schedule
from nvfp4_linear.backends.cuda.tiling import WARP, WARPGROUP
from nvfp4_linear.backends.cuda.walk import Piece, Walk, first_strip, start_walk
from nvfp4_linear.backends.mma.layout import BRICK, BRICK_WORDS, STRIP
from nvfp4_linear.backends.mma.roles import Output, consume, produce
from nvfp4_linear.backends.mma.tiling import WarpPlace, first_sum
from nvfp4_linear.backends.mma.words import read_bricks
from nvfp4_linear.backends.sm120.layout import token_word
from nvfp4_linear.backends.sm120.tiling import FP4Tiling


def program(tiling: FP4Tiling, dtype: str, arch: str) -> PrimFunc:
    tokens, strips, rows, down, across = T.dynamic("tokens, strips, rows, down, across")
    scales, biases, groups, slots, watched = T.dynamic("scales, biases, groups, slots, watched")
    instruction = Path(__file__).with_name("twin.cuh" if arch == "sm_90a" else "kernel.cuh")
    *consumer_groups, producer_group = list(range(tiling.threads // WARPGROUP))

    @T.prim_func
    def nvfp4_sm120(
        X: T.Tensor((strips, across, BRICK_WORDS), T.int32),
        TokenScale: T.Tensor((tokens,), T.float32),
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
        with T.Kernel(workers, threads=tiling.threads, prelude=prelude(instruction)) as block:
            ring = alloc_ring(tiling, 1, Stalled)
            stages = alloc_stages(tiling, ring)
            schedule = Schedule(workers, shared_tiles, span, share)
            walk = start_walk(tiling, arch, schedule, block, tile_tokens, across * BRICK, Y, Groups)
            T.sync_threads()
            with T.ws(producer_group):
                load = partial(load_stage, tiling, stages, walk, X, W)
                produce(tiling, arch, ring, walk, load, WARP)
            with T.ws(*consumer_groups):
                output = Output(lambda token: TokenScale[token], Scale, Bias, Y)
                multiply = partial(multiply_stage, tiling, stages)
                consume(tiling, arch, ring, walk, multiply, output, Slots)

    return nvfp4_sm120


@dataclass(frozen=True)
class Stages:
    ring: Ring
    x: Buffer  # [stage, strip, the words of a step's bricks]
    w: Buffer


@T.macro
def alloc_stages(tiling: FP4Tiling, ring: Ring) -> Stages:
    run = tiling.step_bricks * BRICK_WORDS
    x = T.alloc_shared((tiling.stages, tiling.tokens // STRIP, run), T.int32)
    w = T.alloc_shared((tiling.stages, tiling.rows // STRIP, run), T.int32)
    return Stages(ring, x, w)


@T.macro
def load_stage(
    tiling: FP4Tiling,
    stages: Stages,
    walk: Walk,
    X: Buffer,
    W: Buffer,
    stage: PrimExpr,
    piece: Piece,
    step: PrimExpr,
) -> None:
    """Bricks beyond X or W arrive as zeros."""
    x = tma.tensor_map(X, (walk.tile_tokens // STRIP, tiling.step_bricks, BRICK_WORDS))
    w = tma.tensor_map(W, (tiling.rows // STRIP, tiling.step_bricks, BRICK_WORDS))
    brick, ring = step * tiling.step_bricks, stages.ring
    if T.shuffle_elect(WARP):
        expect_bytes(ring, stage, tiling.stage_bytes(walk.tile_tokens))
        tma.load(w, (first_strip(walk, piece, STRIP), brick, 0), stages.w[stage, 0, 0], ring, stage)
        tma.load(x, (piece.token // STRIP, brick, 0), stages.x[stage, 0, 0], ring, stage)


@T.macro
def multiply_stage(
    tiling: FP4Tiling, stages: Stages, stage: PrimExpr, place: WarpPlace, sums: Buffer
) -> None:
    for across in T.unroll(tiling.across):
        brick = place.brick + across
        w = read_bricks(stages.w, stage, place.strip, tiling.strips, brick, place.lane)
        x = read_bricks(stages.x, stage, place.octet // 2, tiling.octets // 2, brick, place.lane)
        for s in T.unroll(tiling.strips):
            a_scales = T.Select(place.lane % 2 == 0, w.scales[s, 0], w.scales[s, 1])
            for octet in T.unroll(tiling.octets):
                strip, r = octet // 2, octet % 2
                call(
                    "block_scaled_mma",
                    T.access_ptr(sums[first_sum(tiling, s, octet)], "rw", 4),
                    *(w.codes[s, word] for word in (0, 1, 2, 3)),
                    a_scales,
                    *(x.codes[strip, token_word(0, r, half)] for half in (0, 1)),
                    x.scales[strip, r],
                )
    # The stage is released next. TMA refills it through the async proxy, which the barrier alone
    # does not order after shared-memory loads that are still in flight.
    T.fence_proxy_async()
