"""The main loop: one warp fills a ring of stages by TMA, and warpgroups decode and multiply."""

from dataclasses import dataclass

import tilelang.language as T
from tvm.tirx import Buffer, PrimExpr

from nvfp4_linear.backends.hopper import tma
from nvfp4_linear.backends.hopper.decode import decode_slice
from nvfp4_linear.backends.hopper.layout import BRICK, BRICK_BYTES, BRICK_WORDS, CODE_WORDS
from nvfp4_linear.backends.hopper.tiling import SLICE, SLICES, WARP, Place, Tiling
from nvfp4_linear.backends.hopper.walk import Piece, Walk, find_piece

# Weights that a block asks L2 for while the kernel before still runs. Three times as many were
# about 2% slower on an H100, and none 4% slower.
PREFETCH_BYTES = 32 << 10
_OPERAND_WORDS = 4  # registers that hold one WGMMA's weights


@dataclass(frozen=True)
class Ring:
    """The stages in shared memory."""

    x: Buffer  # a stage is one swizzled [tokens, 64] panel for each brick across
    bricks: Buffer
    full: Buffer  # barriers: the stage has landed
    empty: Buffer  # barriers: every consumer warp is done with the stage


@T.macro
def alloc_ring(tiling: Tiling, dtype: str) -> Ring:
    x = T.alloc_shared((tiling.stages * tiling.step_bricks, tiling.tokens, BRICK), dtype)
    stage_shape = (tiling.row_groups, tiling.step_bricks, BRICK_WORDS)
    bricks = T.alloc_shared((tiling.stages, *stage_shape), T.int32)
    full = T.alloc_barrier([1] * tiling.stages)
    empty = T.alloc_barrier([tiling.consumers // WARP] * tiling.stages)
    return Ring(x, bricks, full, empty)


@T.macro
def advance(tiling: Tiling, stage: T.Ref, phase: T.Ref) -> None:
    stage += 1
    if stage == tiling.stages:
        stage = 0
        phase ^= 1


@T.macro
def produce(tiling: Tiling, ring: Ring, walk: Walk, X: Buffer, W: Buffer, lane: PrimExpr) -> None:
    stage = T.alloc_var(T.int32, init=0)
    phase = T.alloc_var(T.int32, init=1)  # a new barrier counts as having ended phase 1
    for index in T.serial(walk.pieces):
        piece = find_piece(tiling, walk, index)
        if index == 0:
            prefetch_weights(tiling, piece, W, lane)
            T.pdl_sync()
            T.pdl_trigger()  # the next kernel may now set up on SMs as they come free
        for step in T.unroll(piece.first_step, piece.end_step, unroll_factor=1):
            T.mbarrier_wait_parity(ring.empty[stage], phase)
            if T.shuffle_elect(WARP):
                load_stage(tiling, ring, stage, walk, piece, step, X, W)
            advance(tiling, stage, phase)


@T.macro
def prefetch_weights(tiling: Tiling, piece: Piece, W: Buffer, lane: PrimExpr) -> None:
    """Only into L2, which stays right even if the kernel before is writing these weights."""
    first = piece.first_step * tiling.step_bricks
    end = T.min(piece.end_step * tiling.step_bricks, W.shape[1])
    size = T.min(end - first, PREFETCH_BYTES // (tiling.row_groups * BRICK_BYTES)) * BRICK_BYTES
    row = piece.row_brick + lane
    if lane < tiling.row_groups and row < W.shape[0]:
        T.call_extern("handle", "nvfp4::prefetch", T.access_ptr(W[row, first, 0], "r"), size)


@T.macro
def load_stage(
    tiling: Tiling,
    ring: Ring,
    stage: PrimExpr,
    walk: Walk,
    piece: Piece,
    step: PrimExpr,
    X: Buffer,
    W: Buffer,
) -> None:
    T.mbarrier_arrive_expect_tx(ring.full[stage], tiling.stage_bytes(walk.tile_tokens))
    corner = piece.row_brick, step * tiling.step_bricks
    if walk.token_tiles == 1:  # no other tile needs these weights, so L2 should let them go first
        tma.load_bricks(W, *corner, ring.bricks, stage, ring.full[stage], evict_first=True)
    else:
        tma.load_bricks(W, *corner, ring.bricks, stage, ring.full[stage], evict_first=False)
    for i in T.unroll(tiling.step_bricks):
        panel, column = stage * tiling.step_bricks + i, step * tiling.depth + i * BRICK
        tma.load_panel(X, piece.token, walk.tile_tokens, column, ring.x, panel, ring.full[stage])


@T.macro
def multiply_piece(
    tiling: Tiling, ring: Ring, piece: Piece, place: Place, sums: Buffer, stage: T.Ref, phase: T.Ref
) -> None:
    """Leave the piece's products in `sums`. One batch is decoded while the one before runs."""
    slices = tiling.across * SLICES
    codes = T.alloc_local((slices,), T.int32)
    scales = T.alloc_local((slices // 2,), T.int32)
    operands = T.alloc_local((2 * tiling.batch * _OPERAND_WORDS,), T.uint32)
    panels = T.alloc_var(T.uint64)
    last_stage = T.alloc_var(T.int32, init=-1)
    for i in T.unroll(tiling.sums):
        sums[i] = 0

    for _ in T.serial(piece.first_step, piece.end_step):
        first_panel = stage * tiling.step_bricks + place.k_group * tiling.across
        panels = describe_panels(ring.x, first_panel * tiling.tokens)
        T.mbarrier_wait_parity(ring.full[stage], phase)
        read_bricks(tiling, ring, stage, place, codes, scales)
        for batch in T.unroll(slices // tiling.batch):
            for i in T.unroll(tiling.batch):
                s = batch * tiling.batch + i
                at = s % (2 * tiling.batch) * _OPERAND_WORDS
                decode_slice(codes[s], scales[s // 2], s % 2, operands, at, ring.x.dtype)
            T.warpgroup_arrive()
            for i in T.unroll(tiling.batch):
                s = batch * tiling.batch + i
                at = s % (2 * tiling.batch) * _OPERAND_WORDS
                multiply_slice(tiling, s, operands, at, panels, sums, ring.x.dtype)
            T.warpgroup_commit_batch()
            T.warpgroup_wait(1)
            if batch == 0 and last_stage >= 0 and place.lane == 0:  # its last batch has now ended
                T.mbarrier_arrive(ring.empty[last_stage])
        last_stage = stage
        advance(tiling, stage, phase)

    T.warpgroup_wait(0)
    T.warpgroup_fence_operand(sums, num_regs=tiling.sums)
    if place.lane == 0:
        T.mbarrier_arrive(ring.empty[last_stage])


@T.macro
def read_bricks(
    tiling: Tiling, ring: Ring, stage: PrimExpr, place: Place, codes: Buffer, scales: Buffer
) -> None:
    """This thread's words of its warpgroup's bricks."""
    for brick in T.unroll(tiling.across):
        row, column = place.row_group, place.k_group * tiling.across + brick
        for i in T.vectorized(SLICES):
            codes[brick * SLICES + i] = ring.bricks[stage, row, column, place.thread * SLICES + i]
        for i in T.vectorized(2):
            scales[brick * 2 + i] = ring.bricks[stage, row, column, CODE_WORDS + place.quad * 2 + i]


def describe_panels(x: Buffer, first_row: PrimExpr) -> PrimExpr:
    """WGMMA's descriptor of the panels in `x`, from one of their 128-byte rows on."""
    return T.call_extern("uint64", "nvfp4::describe_panels", T.access_ptr(x, "r"), first_row)


def multiply_slice(
    tiling: Tiling,
    index: PrimExpr,
    operands: Buffer,
    at: PrimExpr,
    panels: PrimExpr,
    sums: Buffer,
    dtype: str,
) -> PrimExpr:
    """The WGMMA of the `index`th slice of `panels`, with its weights at `operands[at]`."""
    element = index // SLICES * tiling.tokens * BRICK + index % SLICES * SLICE
    kind = {"bfloat16": "bf16", "float16": "fp16"}[str(dtype)]
    return T.ptx_wgmma_rs(
        "float32", f"m64n{tiling.tokens}k16", True, kind, kind, "fp32",
        operands.data, at,
        panels, element // 8,  # descriptors count in 16 bytes
        sums.data, 0,
        1, 1, 1,  # add to the sums, and negate neither operand
    )  # fmt: skip
