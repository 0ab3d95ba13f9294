"""The FP8 main loop: one warp fills a ring of stages, and two warpgroups take turns to multiply.

FP8 WGMMA keeps only about 14 bits of a running sum. So it sums one block of 128 columns at a time,
and each such part is promoted: multiplied by its two scales, and added to a float32 sum. While one
warpgroup promotes, the other's WGMMAs run.
"""

from dataclasses import dataclass

import tilelang.language as T
from tvm.tirx import Buffer, PrimExpr

from nvfp4_linear.backends.cuda import tma
from nvfp4_linear.backends.cuda.pipeline import (
    Pipeline,
    PipelineState,
    advance,
    consumer_release,
    consumer_wait,
    expect_bytes,
    producer_acquire,
    start_state,
)
from nvfp4_linear.backends.cuda.scheduler import TileScheduler, WorkTile, get_work
from nvfp4_linear.backends.cuda.split_k import CONSUMERS_BARRIER
from nvfp4_linear.backends.cuda.tiling import WARP
from nvfp4_linear.backends.hopper.fp8.supply import await_row
from nvfp4_linear.backends.hopper.fp8.tiling import (
    PART,
    PART_SUMS,
    FP8Coord,
    FP8Tiling,
)
from nvfp4_linear.backends.hopper.fp8.weights import Weights
from nvfp4_linear.backends.hopper.pipeline import describe_panels
from nvfp4_linear.fp8 import FP8_BLOCK

_SLICE = 32  # WGMMA's K
_FIRST_TURN_BARRIER = CONSUMERS_BARRIER + 1


@dataclass(frozen=True)
class Stages:
    pipeline: Pipeline
    x: Buffer
    x_scales: Buffer
    w: Buffer


@T.macro
def alloc_stages(tiling: FP8Tiling, pipeline: Pipeline) -> Stages:
    x = T.alloc_shared((tiling.stages, tiling.block_m, FP8_BLOCK), T.uint8)
    x_scales = T.alloc_shared((tiling.stages, tiling.block_m), T.float32)
    w = T.alloc_shared((tiling.stages, FP8_BLOCK, FP8_BLOCK), T.uint8)
    return Stages(pipeline, x, x_scales, w)


@T.macro
def produce(
    tiling: FP8Tiling,
    stages: Stages,
    scheduler: TileScheduler,
    X8: Buffer,
    XScales: Buffer,
    w: Weights,
    Progress: Buffer,
) -> None:
    x_map = tma.tensor_map(X8, (tiling.block_m, FP8_BLOCK), swizzled=True)
    scales_map = tma.tensor_map(XScales, (1, tiling.block_m))
    w_map = tma.tensor_map(w.values, (1, 1, FP8_BLOCK, FP8_BLOCK), swizzled=True)
    pipeline, state = stages.pipeline, start_state(is_producer=True)
    for index in T.serial(scheduler.work_count):
        work = get_work(tiling, scheduler, index)
        down = work.row // FP8_BLOCK
        await_row(pipeline, Progress, w, down)
        for k_tile in T.unroll(work.k_begin, work.k_end, unroll_factor=1):
            producer_acquire(pipeline, state)
            if T.shuffle_elect(WARP):
                stage = state.stage
                expect_bytes(pipeline, stage, tiling.stage_bytes)
                tma.load(
                    x_map, (work.token, k_tile * FP8_BLOCK), stages.x[stage, 0, 0], pipeline, stage
                )
                tma.load(w_map, (down, k_tile, 0, 0), stages.w[stage, 0, 0], pipeline, stage)
                tma.load(
                    scales_map, (k_tile, work.token), stages.x_scales[stage, 0], pipeline, stage
                )
            advance(pipeline, state)


@T.macro
def mainloop(
    tiling: FP8Tiling,
    stages: Stages,
    state: PipelineState,
    work: WorkTile,
    coord: FP8Coord,
    WScales: Buffer,
    acc: Buffer,
) -> None:
    """A step is opened while the last one's WGMMAs run, so only promotion lies between parts."""
    part, scales = T.alloc_local((PART_SUMS,), T.float32), T.alloc_local((2,), T.float32)
    x, w, w_scale = T.alloc_var(T.uint64), T.alloc_var(T.uint64), T.alloc_var(T.float32)
    last_stage = T.alloc_var(T.int32, init=-1)
    pipeline = stages.pipeline
    for i in T.unroll(tiling.acc_size):
        acc[i] = 0
    for i in T.unroll(PART_SUMS):  # so that the first promotion adds nothing
        part[i] = 0
        scales[i % 2] = 0

    for k_tile in T.unroll(work.k_begin, work.k_end, unroll_factor=1):
        x = describe_panels(
            stages.x, state.stage * tiling.block_m + coord.group * tiling.group_tokens
        )
        w = describe_panels(stages.w, state.stage * FP8_BLOCK)
        consumer_wait(pipeline, state)
        w_scale = WScales[work.row // FP8_BLOCK, k_tile]  # which is there once its block is
        for p in T.unroll(tiling.parts):
            promote(part, scales, acc, (p + tiling.parts - 1) % tiling.parts)
            if p == 0:
                if last_stage >= 0:
                    consumer_release(pipeline, last_stage, coord.lane)
                T.sync_threads(_FIRST_TURN_BARRIER + coord.group, tiling.consumers)
            start_part(x, p * PART, w, part)
            if p == 0:
                pass_turn(tiling, coord)
            for r in T.unroll(2):
                scales[r] = stages.x_scales[state.stage, coord.token + p * PART + 8 * r] * w_scale
        last_stage = state.stage
        advance(pipeline, state)
    promote(part, scales, acc, tiling.parts - 1)
    consumer_release(pipeline, last_stage, coord.lane)


def pass_turn(tiling: FP8Tiling, coord: FP8Coord) -> PrimExpr:
    """Let the other warpgroup begin a step. Left alone, the two would promote at the same time."""
    return T.named_barrier_arrive(_FIRST_TURN_BARRIER + 1 - coord.group, tiling.consumers)


@T.macro
def promote(part: Buffer, scales: Buffer, acc: Buffer, index: PrimExpr) -> None:
    """Wait for the part's WGMMAs, and add it to the `index`th part of the sums."""
    T.warpgroup_wait(0)
    T.warpgroup_fence_operand(part, num_regs=PART_SUMS)
    for i in T.unroll(PART_SUMS):
        acc[index * PART_SUMS + i] += part[i] * scales[i // 2 % 2]


@T.macro
def start_part(x: PrimExpr, token: PrimExpr, w: PrimExpr, part: Buffer) -> None:
    """64 tokens of the panel `x` from `token` on, by the block `w`."""
    T.warpgroup_fence_operand(part, num_regs=PART_SUMS)
    T.warpgroup_arrive()
    for s in T.unroll(FP8_BLOCK // _SLICE):
        T.ptx_wgmma_ss(
            "float32", f"m{PART}n{FP8_BLOCK}k{_SLICE}", True, True, "e4m3", "e4m3", "fp32",
            x, (token * FP8_BLOCK + s * _SLICE) // 16,  # descriptors count in 16 bytes
            w, s * _SLICE // 16,
            part.data, 0,
            s > 0, 1, 1,  # the first overwrites the part, and none negates an operand
        )  # fmt: skip
    T.warpgroup_commit_batch()
