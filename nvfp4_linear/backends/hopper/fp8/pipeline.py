"""The FP8 main loop: one warp fills a ring of stages, and two warpgroups take turns to multiply.

FP8 WGMMA keeps only about 14 bits of a running sum. So it sums one block of 128 columns at a time,
and each such part is promoted: multiplied by its two scales, and added to a float32 sum. While one
warpgroup promotes, the other's WGMMAs run.
"""

from dataclasses import dataclass

import tilelang.language as T
from tvm.tirx import Buffer, PrimExpr

from nvfp4_linear.backends.cuda import tma
from nvfp4_linear.backends.cuda.exchange import CONSUMERS_BARRIER
from nvfp4_linear.backends.cuda.ring import (
    Cursor,
    Ring,
    advance,
    await_empty,
    await_full,
    expect_bytes,
    release,
    start_cursor,
)
from nvfp4_linear.backends.cuda.tiling import WARP
from nvfp4_linear.backends.cuda.walk import Piece, Walk, find_piece
from nvfp4_linear.backends.hopper.fp8.supply import await_row
from nvfp4_linear.backends.hopper.fp8.tiling import (
    PART,
    PART_SUMS,
    FP8Place,
    FP8Tiling,
)
from nvfp4_linear.backends.hopper.fp8.weights import Weights
from nvfp4_linear.backends.hopper.pipeline import describe_panels
from nvfp4_linear.fp8 import FP8_BLOCK

_SLICE = 32  # WGMMA's K
_FIRST_TURN_BARRIER = CONSUMERS_BARRIER + 1


@dataclass(frozen=True)
class Stages:
    ring: Ring
    x: Buffer
    x_scales: Buffer
    w: Buffer


@T.macro
def alloc_stages(tiling: FP8Tiling, ring: Ring) -> Stages:
    x = T.alloc_shared((tiling.stages, tiling.tokens, FP8_BLOCK), T.uint8)
    x_scales = T.alloc_shared((tiling.stages, tiling.tokens), T.float32)
    w = T.alloc_shared((tiling.stages, FP8_BLOCK, FP8_BLOCK), T.uint8)
    return Stages(ring, x, x_scales, w)


@T.macro
def produce(
    tiling: FP8Tiling,
    stages: Stages,
    walk: Walk,
    X8: Buffer,
    XScales: Buffer,
    w: Weights,
    Progress: Buffer,
) -> None:
    x_map = tma.tensor_map(X8, (tiling.tokens, FP8_BLOCK), swizzled=True)
    scales_map = tma.tensor_map(XScales, (1, tiling.tokens))
    w_map = tma.tensor_map(w.values, (1, 1, FP8_BLOCK, FP8_BLOCK), swizzled=True)
    ring, cursor = stages.ring, start_cursor(is_producer=True)
    for index in T.serial(walk.pieces):
        piece = find_piece(tiling, walk, index)
        down = piece.row // FP8_BLOCK
        await_row(ring, Progress, w, down)
        for step in T.unroll(piece.first_step, piece.end_step, unroll_factor=1):
            await_empty(ring, cursor)
            if T.shuffle_elect(WARP):
                stage = cursor.stage
                expect_bytes(ring, stage, tiling.stage_bytes)
                tma.load(x_map, (piece.token, step * FP8_BLOCK), stages.x[stage, 0, 0], ring, stage)
                tma.load(w_map, (down, step, 0, 0), stages.w[stage, 0, 0], ring, stage)
                tma.load(scales_map, (step, piece.token), stages.x_scales[stage, 0], ring, stage)
            advance(ring, cursor)


@T.macro
def multiply_piece(
    tiling: FP8Tiling,
    stages: Stages,
    cursor: Cursor,
    piece: Piece,
    place: FP8Place,
    WScales: Buffer,
    sums: Buffer,
) -> None:
    """A step is opened while the last one's WGMMAs run, so only promotion lies between parts."""
    part, scales = T.alloc_local((PART_SUMS,), T.float32), T.alloc_local((2,), T.float32)
    x, w, w_scale = T.alloc_var(T.uint64), T.alloc_var(T.uint64), T.alloc_var(T.float32)
    last_stage = T.alloc_var(T.int32, init=-1)
    ring = stages.ring
    for i in T.unroll(tiling.sums):
        sums[i] = 0
    for i in T.unroll(PART_SUMS):  # so that the first promotion adds nothing
        part[i] = 0
        scales[i % 2] = 0

    for step in T.unroll(piece.first_step, piece.end_step, unroll_factor=1):
        x = describe_panels(
            stages.x, cursor.stage * tiling.tokens + place.group * tiling.group_tokens
        )
        w = describe_panels(stages.w, cursor.stage * FP8_BLOCK)
        await_full(ring, cursor)
        w_scale = WScales[piece.row // FP8_BLOCK, step]  # which is there once its block is
        for p in T.unroll(tiling.parts):
            promote(part, scales, sums, (p + tiling.parts - 1) % tiling.parts)
            if p == 0:
                if last_stage >= 0:
                    release(ring, last_stage, place.lane)
                T.sync_threads(_FIRST_TURN_BARRIER + place.group, tiling.consumers)
            start_part(x, p * PART, w, part)
            if p == 0:
                pass_turn(tiling, place)
            for r in T.unroll(2):
                scales[r] = stages.x_scales[cursor.stage, place.token + p * PART + 8 * r] * w_scale
        last_stage = cursor.stage
        advance(ring, cursor)
    promote(part, scales, sums, tiling.parts - 1)
    release(ring, last_stage, place.lane)


def pass_turn(tiling: FP8Tiling, place: FP8Place) -> PrimExpr:
    """Let the other warpgroup begin a step. Left alone, the two would promote at the same time."""
    return T.named_barrier_arrive(_FIRST_TURN_BARRIER + 1 - place.group, tiling.consumers)


@T.macro
def promote(part: Buffer, scales: Buffer, sums: Buffer, index: PrimExpr) -> None:
    """Wait for the part's WGMMAs, and add it to the `index`th part of the sums."""
    T.warpgroup_wait(0)
    T.warpgroup_fence_operand(part, num_regs=PART_SUMS)
    for i in T.unroll(PART_SUMS):
        sums[index * PART_SUMS + i] += part[i] * scales[i // 2 % 2]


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
