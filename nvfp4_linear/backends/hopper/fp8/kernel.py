"""The FP8 kernel: Y = X W^T x global scale + bias, from the operands that converter.py leaves.

FP8 WGMMA keeps only about 14 bits of a running sum. So it sums one block of 128 columns at a time,
and each such part is promoted: multiplied by its two scales, and added to a float32 sum. While one
warpgroup promotes, the other's WGMMAs run.

Tokens are WGMMA's M here, so that a thread needs only two tokens' scales for a part. Its sums are

    part[4 i + 2 r + j]    of    token 16 warp + 8 r + lane / 4,    held row 8 i + 2 (lane % 4) + j
"""

from dataclasses import dataclass

import tilelang.language as T
from tvm.tirx import Buffer, PrimExpr, PrimFunc

from nvfp4_linear.backends.cuda import tma
from nvfp4_linear.backends.cuda.exchange import gather_sums, holds_total
from nvfp4_linear.backends.cuda.ring import (
    Cursor,
    Ring,
    advance,
    alloc_ring,
    await_empty,
    await_full,
    expect_bytes,
    release,
    start_cursor,
)
from nvfp4_linear.backends.cuda.schedule import Schedule
from nvfp4_linear.backends.cuda.tiling import WARP, Place
from nvfp4_linear.backends.cuda.vectors import VECTOR, store_vector
from nvfp4_linear.backends.cuda.walk import Piece, Walk, find_piece, row_terms, start_walk
from nvfp4_linear.backends.hopper.fp8.tiling import (
    CONSUMER_REGISTERS,
    PART,
    PRODUCER_REGISTERS,
    FP8Tiling,
)
from nvfp4_linear.backends.hopper.kernel import PRELUDE
from nvfp4_linear.backends.hopper.pipeline import describe_panels
from nvfp4_linear.fp8 import FP8_BLOCK

_SLICE = 32  # WGMMA's K
_PART_SUMS = FP8_BLOCK // 2  # a thread's


@dataclass(frozen=True)
class Operands:
    """In global memory, or a ring's stages of them."""

    x: Buffer
    x_scales: Buffer
    w: Buffer


@dataclass(frozen=True)
class FP8Place(Place):
    rank: PrimExpr  # of the block in its cluster
    group_token: PrimExpr  # its warpgroup's first, in the tile
    token: PrimExpr  # its own first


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
                place = _place(tiling, rank, warp)
                sums = T.alloc_local((tiling.sums,), T.float32)
                cursor = start_cursor(is_producer=False)
                for index in T.serial(walk.pieces):
                    piece = find_piece(tiling, walk, index)
                    multiply_piece(tiling, ring, stages, cursor, piece, place, WScales, sums)
                    gather_sums(tiling, ring, walk, piece, place, sums, Slots)
                    if holds_total(piece, place):
                        store_tile(tiling, walk, piece, place, sums, Scale, Bias, Y)

    return nvfp4_fp8


def _grid(tiling: FP8Tiling, workers: PrimExpr) -> T.KernelLaunchFrame:
    options = {"threads": tiling.threads, "prelude": PRELUDE}
    if tiling.cluster == 1:
        return T.Kernel(workers, **options)
    return T.ClusterKernel(workers * tiling.cluster, cluster_dims=tiling.cluster, **options)


def _place(tiling: FP8Tiling, rank: PrimExpr, warp: PrimExpr) -> FP8Place:
    lane, group_token = T.get_thread_binding() % WARP, (warp >> 2) * tiling.group_tokens
    token = group_token + (warp & 3) * 16 + lane // 4
    return FP8Place(0, rank * (tiling.consumers // WARP) + warp, lane, rank, group_token, token)


@T.macro
def alloc_stages(tiling: FP8Tiling) -> Operands:
    x = T.alloc_shared((tiling.stages, tiling.tokens, FP8_BLOCK), T.uint8)
    w = T.alloc_shared((tiling.stages, FP8_BLOCK, FP8_BLOCK), T.uint8)
    x_scales = T.alloc_shared((tiling.stages, tiling.tokens), T.float32)
    return Operands(x, x_scales, w)


@T.macro
def produce(
    tiling: FP8Tiling, ring: Ring, stages: Operands, walk: Walk, rank: PrimExpr, source: Operands
) -> None:
    x = tma.tensor_map(source.x, (tiling.tokens // tiling.cluster, FP8_BLOCK), swizzled=True)
    x_scales = tma.tensor_map(source.x_scales, (1, tiling.tokens))
    w = tma.tensor_map(source.w, (1, 1, FP8_BLOCK, FP8_BLOCK), swizzled=True)
    token = rank * (tiling.tokens // tiling.cluster)  # each block loads its share of X for all
    cursor = start_cursor(is_producer=True)
    for index in T.serial(walk.pieces):
        piece = find_piece(tiling, walk, index)
        for step in T.unroll(piece.first_step, piece.end_step, unroll_factor=1):
            await_empty(ring, cursor)
            if T.shuffle_elect(WARP):
                stage = cursor.stage
                expect_bytes(ring, stage, tiling.stage_bytes)
                corner = piece.token + token, step * FP8_BLOCK
                tma.load(x, corner, stages.x[stage, token, 0], ring, stage, blocks=tiling.cluster)
                tma.load(
                    w,
                    (piece.row // FP8_BLOCK + rank, step, 0, 0),
                    stages.w[stage, 0, 0],
                    ring,
                    stage,
                )
                tma.load(x_scales, (step, piece.token), stages.x_scales[stage, 0], ring, stage)
            advance(ring, cursor)
    if tiling.cluster > 1:  # a block must outlive the other's last arrival at its barriers
        for _ in T.serial(tiling.stages):
            await_empty(ring, cursor)
            advance(ring, cursor)


@T.macro
def multiply_piece(
    tiling: FP8Tiling,
    ring: Ring,
    stages: Operands,
    cursor: Cursor,
    piece: Piece,
    place: FP8Place,
    WScales: Buffer,
    sums: Buffer,
) -> None:
    """A step is opened while the last one's WGMMAs run, so only promotion lies between parts."""
    part, scales = T.alloc_local((_PART_SUMS,), T.float32), T.alloc_local((2,), T.float32)
    x, w, w_scale = T.alloc_var(T.uint64), T.alloc_var(T.uint64), T.alloc_var(T.float32)
    last_stage = T.alloc_var(T.int32, init=-1)
    down = T.min(piece.row // FP8_BLOCK + place.rank, WScales.shape[0] - 1)
    for i in T.unroll(tiling.sums):
        sums[i] = 0
    for i in T.unroll(_PART_SUMS):  # so that the first promotion adds nothing
        part[i] = 0
        scales[i % 2] = 0

    for step in T.unroll(piece.first_step, piece.end_step, unroll_factor=1):
        w_scale = WScales[down, step]
        x = describe_panels(stages.x, cursor.stage * tiling.tokens + place.group_token)
        w = describe_panels(stages.w, cursor.stage * FP8_BLOCK)
        await_full(ring, cursor)
        for p in T.unroll(tiling.parts):
            promote(part, scales, sums, (p + tiling.parts - 1) % tiling.parts)
            start_part(x, p * PART, w, part)
            if p == 0 and last_stage >= 0:
                release(ring, last_stage, place.lane)
            for r in T.unroll(2):
                scales[r] = stages.x_scales[cursor.stage, place.token + p * PART + 8 * r] * w_scale
        last_stage = cursor.stage
        advance(ring, cursor)
    promote(part, scales, sums, tiling.parts - 1)
    release(ring, last_stage, place.lane)


@T.macro
def promote(part: Buffer, scales: Buffer, sums: Buffer, index: PrimExpr) -> None:
    """Wait for the part's WGMMAs, and add it to the `index`th part of the sums."""
    T.warpgroup_wait(0)
    T.warpgroup_fence_operand(part, num_regs=_PART_SUMS)
    for i in T.unroll(_PART_SUMS):
        sums[index * _PART_SUMS + i] += part[i] * scales[i // 2 % 2]


@T.macro
def start_part(x: PrimExpr, token: PrimExpr, w: PrimExpr, part: Buffer) -> None:
    """64 tokens of the panel `x` from `token` on, by the block `w`."""
    T.warpgroup_fence_operand(part, num_regs=_PART_SUMS)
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


@T.macro
def store_tile(
    tiling: FP8Tiling,
    walk: Walk,
    piece: Piece,
    place: FP8Place,
    sums: Buffer,
    Scale: Buffer,
    Bias: Buffer,
    Y: Buffer,
) -> None:
    """Straight from registers. W's rows are held so that a thread has runs of eight."""
    scales, biases = (
        T.alloc_local((FP8_BLOCK // 4,), T.float32),
        T.alloc_local((FP8_BLOCK // 4,), Y.dtype),
    )
    run = T.alloc_local((VECTOR,), T.float32)
    first_row = place.rank * FP8_BLOCK + place.lane % 4 * 8
    for i in T.unroll(FP8_BLOCK // 4):
        scales[i], biases[i] = row_terms(walk, piece, first_row + i // 8 * 32 + i % 8, Scale, Bias)
    for p in T.unroll(tiling.parts):
        for r in T.unroll(2):
            for c in T.unroll(FP8_BLOCK // 32):
                for e in T.unroll(8):
                    total = sums[p * _PART_SUMS + 4 * (4 * c + e // 2) + 2 * r + e % 2]
                    run[e] = total * scales[8 * c + e] + T.cast(biases[8 * c + e], T.float32)
                token = piece.token + place.token + p * PART + 8 * r
                store_vector(run, Y, token, piece.row + first_row + 32 * c)
