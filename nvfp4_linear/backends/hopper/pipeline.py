"""The main loop: one warp fills a ring of stages by TMA, and warpgroups decode and multiply."""

from dataclasses import dataclass

import tilelang.language as T
from tvm.tirx import Buffer, PrimExpr

from nvfp4_linear.backends.cuda import tma
from nvfp4_linear.backends.cuda.compiler import call
from nvfp4_linear.backends.cuda.pairs import MMA_TYPES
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
from nvfp4_linear.backends.cuda.walk import Piece, Walk, find_piece, first_strip, reads_weights_once
from nvfp4_linear.backends.hopper.decode import decode_slice
from nvfp4_linear.backends.hopper.layout import BRICK, BRICK_BYTES, BRICK_WORDS, CODE_WORDS
from nvfp4_linear.backends.hopper.tiling import SLICE, SLICES, HopperPlace, HopperTiling

# Weights that a block asks L2 for while the kernel before still runs. Three times as many were
# about 2% slower on an H100, and none 4% slower.
PREFETCH_BYTES = 32 << 10
_OPERAND_WORDS = 4  # registers that hold one WGMMA's weights
_RUNS = 3  # a TMA box is at most 256 elements wide, so a brick is moved as three runs


@dataclass(frozen=True)
class Stages:
    ring: Ring
    x: Buffer  # a stage is one swizzled [tokens, 64] panel for each brick across
    bricks: Buffer


@T.macro
def alloc_stages(tiling: HopperTiling, ring: Ring, dtype: str) -> Stages:
    x = T.alloc_shared((tiling.stages * tiling.step_bricks, tiling.tokens, BRICK), dtype)
    stage_shape = (tiling.row_groups, tiling.step_bricks, BRICK_WORDS)
    bricks = T.alloc_shared((tiling.stages, *stage_shape), T.int32)
    return Stages(ring, x, bricks)


def panels(matrix: Buffer, walk: Walk) -> PrimExpr:
    """TMA's map of X or Y."""
    return tma.tensor_map(matrix, (walk.tile_tokens, BRICK), swizzled=True)


@T.macro
def produce(
    tiling: HopperTiling, stages: Stages, walk: Walk, X: Buffer, W: Buffer, lane: PrimExpr
) -> None:
    cursor = start_cursor(is_producer=True)
    for index in T.serial(walk.pieces):
        piece = find_piece(tiling, walk, index)
        if index == 0:
            prefetch_weights(tiling, walk, piece, W, lane)
            T.pdl_sync()
            T.pdl_trigger()  # the next kernel may now set up on SMs as they come free
        for step in T.unroll(piece.first_step, piece.end_step, unroll_factor=1):
            await_empty(stages.ring, cursor)
            if T.shuffle_elect(WARP):
                load_stage(tiling, stages, cursor.stage, walk, piece, step, X, W)
            advance(stages.ring, cursor)


@T.macro
def prefetch_weights(
    tiling: HopperTiling, walk: Walk, piece: Piece, W: Buffer, lane: PrimExpr
) -> None:
    """Only into L2, which stays right even if the kernel before is writing these weights."""
    first = piece.first_step * tiling.step_bricks
    end = T.min(piece.end_step * tiling.step_bricks, W.shape[1])
    size = T.min(end - first, PREFETCH_BYTES // (tiling.row_groups * BRICK_BYTES)) * BRICK_BYTES
    row = first_strip(walk, piece, BRICK) + lane
    if lane < tiling.row_groups and row < W.shape[0]:
        call("prefetch", T.access_ptr(W[row, first, 0], "r"), size)


@T.macro
def load_stage(
    tiling: HopperTiling,
    stages: Stages,
    stage: PrimExpr,
    walk: Walk,
    piece: Piece,
    step: PrimExpr,
    X: Buffer,
    W: Buffer,
) -> None:
    """Bricks beyond W, and columns beyond X, arrive as zeros."""
    expect_bytes(stages.ring, stage, tiling.stage_bytes(walk.tile_tokens))
    corner = first_strip(walk, piece, BRICK), step * tiling.step_bricks * _RUNS, 0
    route = (
        _brick_runs(tiling, W),
        corner,
        stages.bricks[stage, 0, 0, 0],
        stages.ring,
        stage,
    )
    if reads_weights_once(walk):
        tma.load(*route, evict_first=True)
    else:
        tma.load(*route)
    for i in T.unroll(tiling.step_bricks):
        panel, column = stage * tiling.step_bricks + i, step * tiling.depth + i * BRICK
        tma.load(
            panels(X, walk),
            (piece.token, column),
            stages.x[panel, 0, 0],
            stages.ring,
            stage,
        )


def _brick_runs(tiling: HopperTiling, W: Buffer) -> PrimExpr:
    """TMA's map of W."""
    run = BRICK_WORDS // _RUNS
    box = tiling.row_groups, tiling.step_bricks * _RUNS, run
    return tma.tensor_map(W, box, shape=(W.shape[0], W.shape[1] * _RUNS, run))


@T.macro
def multiply_piece(
    tiling: HopperTiling,
    stages: Stages,
    cursor: Cursor,
    piece: Piece,
    place: HopperPlace,
    sums: Buffer,
) -> None:
    """Leave the piece's products in `sums`. One batch is decoded while the one before runs."""
    slices = tiling.across * SLICES
    codes = T.alloc_local((slices,), T.int32)
    scales = T.alloc_local((slices // 2,), T.int32)
    operands = T.alloc_local((2 * tiling.batch * _OPERAND_WORDS,), T.uint32)
    x = T.alloc_var(T.uint64)
    last_stage = T.alloc_var(T.int32, init=-1)
    for i in T.unroll(tiling.sums):
        sums[i] = 0

    for _ in T.serial(piece.first_step, piece.end_step):
        first_panel = cursor.stage * tiling.step_bricks + place.k_group * tiling.across
        x = describe_panels(stages.x, first_panel * tiling.tokens)
        await_full(stages.ring, cursor)
        read_bricks(tiling, stages, cursor.stage, place, codes, scales)
        for batch in T.unroll(slices // tiling.batch):
            for i in T.unroll(tiling.batch):
                s = batch * tiling.batch + i
                at = s % (2 * tiling.batch) * _OPERAND_WORDS
                decode_slice(codes[s], scales[s // 2], s % 2, operands, at, stages.x.dtype)
            T.warpgroup_arrive()
            for i in T.unroll(tiling.batch):
                s = batch * tiling.batch + i
                at = s % (2 * tiling.batch) * _OPERAND_WORDS
                multiply_slice(tiling, s, operands, at, x, sums, stages.x.dtype)
            T.warpgroup_commit_batch()
            T.warpgroup_wait(1)
            if batch == 0 and last_stage >= 0:  # its last batch has now ended
                release(stages.ring, last_stage, place.lane)
        last_stage = cursor.stage
        advance(stages.ring, cursor)

    T.warpgroup_wait(0)
    T.warpgroup_fence_operand(sums, num_regs=tiling.sums)
    release(stages.ring, last_stage, place.lane)


@T.macro
def read_bricks(
    tiling: HopperTiling,
    stages: Stages,
    stage: PrimExpr,
    place: HopperPlace,
    codes: Buffer,
    scales: Buffer,
) -> None:
    """This thread's words of its warpgroup's bricks."""
    for brick in T.unroll(tiling.across):
        row, column = place.row_group, place.k_group * tiling.across + brick
        for i in T.vectorized(SLICES):
            codes[brick * SLICES + i] = stages.bricks[stage, row, column, place.thread * SLICES + i]
        for i in T.vectorized(2):
            scales[brick * 2 + i] = stages.bricks[
                stage, row, column, CODE_WORDS + place.quad * 2 + i
            ]


def describe_panels(x: Buffer, first_row: PrimExpr) -> PrimExpr:
    """WGMMA's descriptor of the panels in `x`, from one of their 128-byte rows on."""
    return T.call_extern("uint64", "nvfp4::describe_panels", T.access_ptr(x, "r"), first_row)


def multiply_slice(
    tiling: HopperTiling,
    index: PrimExpr,
    operands: Buffer,
    at: PrimExpr,
    x: PrimExpr,
    sums: Buffer,
    dtype: str,
) -> PrimExpr:
    """The WGMMA of the `index`th slice of the panels `x`, with its weights at `operands[at]`."""
    element = index // SLICES * tiling.tokens * BRICK + index % SLICES * SLICE
    kind = MMA_TYPES[str(dtype)]
    return T.ptx_wgmma_rs(
        "float32", f"m64n{tiling.tokens}k16", True, kind, kind, "fp32",
        operands.data, at,
        x, element // 8,  # descriptors count in 16 bytes
        sums.data, 0,
        1, 1, 1,  # add to the sums, and negate neither operand
    )  # fmt: skip
