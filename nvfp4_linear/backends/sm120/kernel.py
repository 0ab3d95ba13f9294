"""The SM120 kernel: Y = X W^T x token's scale x global scale + bias, with X and W both in NVFP4.

It computes Y^T = W X^T, from atoms that are already in the lanes' order: layout.py draws them,
and quantizer.py makes X's. Blocks are persistent:

    producer warp    load_stage        TMA of codes and scales into a stage
    consumer warps   multiply_stage    read, block-scaled MMA

Those run for each K tile of each work tile, in the loops of mma/mainloop.py.

For Hopper, which lacks the instruction, it is built with the software twin in twin.cuh.
"""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import tilelang.language as T
from tvm.tirx import Buffer, PrimExpr, PrimFunc

from nvfp4_linear.backends.cuda import tma
from nvfp4_linear.backends.cuda.compiler import call, prelude
from nvfp4_linear.backends.cuda.pipeline import Pipeline, alloc_pipeline, expect_bytes
from nvfp4_linear.backends.cuda.schedule import Problem, Schedule
from nvfp4_linear.backends.cuda.scheduler import (
    ExpertMap,
    TileScheduler,
    WorkTile,
    make_scheduler,
)
from nvfp4_linear.backends.cuda.tiling import WARP, WARPGROUP
from nvfp4_linear.backends.mma.layout import ATOM, ATOM_WORDS, STRIP
from nvfp4_linear.backends.mma.mainloop import Output, consume, produce, read_atoms
from nvfp4_linear.backends.mma.tiling import WarpCoord, acc_offset
from nvfp4_linear.backends.sm120.layout import token_word
from nvfp4_linear.backends.sm120.tiling import FP4Tiling


def program(tiling: FP4Tiling, dtype: str, arch: str) -> PrimFunc:
    tokens, strips, rows, down, across = T.dynamic("tokens, strips, rows, down, across")
    scales, biases, groups, slots, watched = T.dynamic("scales, biases, groups, slots, watched")
    instruction = Path(__file__).with_name("twin.cuh" if arch == "sm_90a" else "kernel.cuh")
    *consumer_groups, producer_group = list(range(tiling.threads // WARPGROUP))

    @T.prim_func
    def nvfp4_sm120(
        X: T.Tensor((strips, across, ATOM_WORDS), T.int32),
        W: T.Tensor((down, across, ATOM_WORDS), T.int32),
        Unused: T.Tensor((0, 1), T.uint8),
        Scale: T.Tensor((scales,), T.float32),
        Bias: T.Tensor((biases,), dtype),
        Y: T.Tensor((tokens, rows), dtype),
        Partials: T.Tensor((slots, *tiling.partials_shape), T.float32),
        Stalled: T.Tensor((watched,), T.int32),
        tile_tokens: T.int32,
        workers: T.int32,
        split_tiles: T.int32,
        span: T.int32,
        share: T.int32,
        Groups: T.Tensor((groups,), T.int32),
        TokenScale: T.Tensor((tokens,), T.float32),
    ) -> None:
        with T.Kernel(workers, threads=tiling.threads, prelude=prelude(instruction)) as block:
            pipeline = alloc_pipeline(tiling, tiling.stages, 1, Stalled)
            stages = alloc_stages(tiling, pipeline)
            schedule = Schedule(workers, split_tiles, span, share)
            problem, experts = Problem(tokens, rows, across * ATOM), ExpertMap(Groups)
            scheduler = make_scheduler(tiling, arch, problem, schedule, block, tile_tokens, experts)
            T.sync_threads()
            with T.ws(producer_group):
                load = partial(load_stage, tiling, stages, scheduler, X, W)
                produce(tiling, arch, pipeline, scheduler, load, WARP)
            with T.ws(*consumer_groups):
                output = Output(lambda token: TokenScale[token], Scale, Bias, Y)
                multiply = partial(multiply_stage, tiling, stages)
                consume(tiling, arch, pipeline, scheduler, multiply, output, Partials)

    return nvfp4_sm120


@dataclass(frozen=True)
class Stages:
    pipeline: Pipeline
    x: Buffer  # [stage, strip, the words of a K tile's atoms]
    w: Buffer


@T.macro
def alloc_stages(tiling: FP4Tiling, pipeline: Pipeline) -> Stages:
    run = tiling.stage_atoms * ATOM_WORDS
    x = T.alloc_shared((tiling.stages, tiling.block_m // STRIP, run), T.int32)
    w = T.alloc_shared((tiling.stages, tiling.block_n // STRIP, run), T.int32)
    return Stages(pipeline, x, w)


@T.macro
def load_stage(
    tiling: FP4Tiling,
    stages: Stages,
    scheduler: TileScheduler,
    X: Buffer,
    W: Buffer,
    stage: PrimExpr,
    work: WorkTile,
    k_tile: PrimExpr,
) -> None:
    """Atoms beyond X or W arrive as zeros."""
    x = tma.tensor_map(X, (scheduler.tile_tokens // STRIP, tiling.stage_atoms, ATOM_WORDS))
    w = tma.tensor_map(W, (tiling.block_n // STRIP, tiling.stage_atoms, ATOM_WORDS))
    atom, pipeline = k_tile * tiling.stage_atoms, stages.pipeline
    if T.shuffle_elect(WARP):
        expect_bytes(pipeline, stage, tiling.stage_bytes(scheduler.tile_tokens))
        tma.load(
            w,
            (scheduler.first_strip(work, STRIP), atom, 0),
            stages.w[stage, 0, 0],
            pipeline,
            stage,
        )
        tma.load(x, (work.token // STRIP, atom, 0), stages.x[stage, 0, 0], pipeline, stage)


@T.macro
def multiply_stage(
    tiling: FP4Tiling, stages: Stages, stage: PrimExpr, coord: WarpCoord, acc: Buffer
) -> None:
    for across in T.unroll(tiling.k_atoms):
        atom = coord.atom + across
        w = read_atoms(stages.w, stage, coord.strip, tiling.strips, atom, coord.lane)
        x = read_atoms(stages.x, stage, coord.frag // 2, tiling.token_frags // 2, atom, coord.lane)
        for s in T.unroll(tiling.strips):
            a_scales = T.Select(coord.lane % 2 == 0, w.scales[s, 0], w.scales[s, 1])
            for frag in T.unroll(tiling.token_frags):
                strip, r = frag // 2, frag % 2
                call(
                    "block_scaled_mma",
                    T.access_ptr(acc[acc_offset(tiling, s, frag)], "rw", 4),
                    *(w.codes[s, word] for word in (0, 1, 2, 3)),
                    a_scales,
                    *(x.codes[strip, token_word(0, r, half)] for half in (0, 1)),
                    x.scales[strip, r],
                )
    # The stage is released next. TMA refills it through the async proxy, which the barrier alone
    # does not order after shared-memory loads that are still in flight.
    T.fence_proxy_async()
