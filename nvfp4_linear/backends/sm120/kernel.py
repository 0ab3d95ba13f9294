"""The SM120 kernel: Y = X W^T x token's scale x global scale + bias, with X and W both in NVFP4.

It computes Y^T = W X^T, from atoms that are already in the lanes' order: layout.py draws them,
and quantizer.py makes X's. Blocks are persistent:

    producer warp    load_stage        TMA of codes and scales into a stage
    consumer warps   multiply_stage    read, block-scaled MMA

Those run for each K tile of each work tile, in the loops of mma/mainloop.py. In the largest
tiling two groups of consumers play ping-pong, so that one multiplies while the other stores.

For Hopper, which lacks the instruction, it is built with the software twin in twin.cuh.
"""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import tilelang.language as T
from tvm.tirx import Buffer, PrimExpr, PrimFunc

from nvfp4_linear.backends.cuda import tma
from nvfp4_linear.backends.cuda.compiler import call, prelude
from nvfp4_linear.backends.cuda.intrinsics import kept, once, shared_address
from nvfp4_linear.backends.cuda.pipeline import Pipeline, alloc_pipeline, expect_bytes
from nvfp4_linear.backends.cuda.schedule import Problem, Schedule
from nvfp4_linear.backends.cuda.scheduler import (
    ExpertMap,
    TileScheduler,
    WorkTile,
    make_scheduler,
)
from nvfp4_linear.backends.cuda.tiling import WARP, WARPGROUP
from nvfp4_linear.backends.mma.epilogue import Output
from nvfp4_linear.backends.mma.layout import ATOM, ATOM_BYTES, ATOM_WORDS, STRIP
from nvfp4_linear.backends.mma.mainloop import (
    ACCESS_HEADER,
    consume,
    load_shared,
    produce,
)
from nvfp4_linear.backends.mma.tiling import WarpCoord, acc_offset
from nvfp4_linear.backends.sm120.layout import code_word, scale_word, token_word
from nvfp4_linear.backends.sm120.tiling import FP4Tiling, PingPongTiling


def instructions(arch: str) -> Path:
    """The header with Blackwell's FP4 instructions, or with their twins for Hopper."""
    return Path(__file__).with_name("twin.cuh" if arch == "sm_90a" else "kernel.cuh")


def program(tiling: FP4Tiling, dtype: str, arch: str) -> PrimFunc:
    tokens, strips, rows, down, across = T.dynamic("tokens, strips, rows, down, across")
    scales, biases, groups, slots, watched = T.dynamic("scales, biases, groups, slots, watched")
    header = prelude(ACCESS_HEADER, instructions(arch))
    *consumer_groups, producer_group = list(range(tiling.threads // WARPGROUP))
    is_ping_pong = isinstance(tiling, PingPongTiling)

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
        with T.Kernel(workers, threads=tiling.threads, prelude=header) as block:
            pipeline = alloc_pipeline(tiling, tiling.stages, 1, Stalled)
            order = alloc_pipeline(tiling, 2, 1, Stalled) if is_ping_pong else None
            stages = alloc_stages(tiling, pipeline)
            schedule = Schedule(workers, split_tiles, span, share)
            problem, experts = Problem(tokens, rows, across * ATOM), ExpertMap(Groups)
            scheduler = make_scheduler(tiling, arch, problem, schedule, block, tile_tokens, experts)
            T.sync_threads()
            with T.ws(producer_group):
                load = partial(load_stage, tiling, stages, scheduler, X, W)
                produce(tiling, arch, pipeline, scheduler, lambda work: partial(load, work), WARP)
            with T.ws(*consumer_groups):
                output = Output(Y, Scale, Bias, TokenScale=TokenScale)
                multiply = partial(multiply_stage, tiling)
                find = partial(locate_operands, tiling, stages)
                consume(
                    tiling, arch, pipeline, scheduler, find, multiply, output, Partials, order=order
                )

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
    work: WorkTile,
    stage: PrimExpr,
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


@dataclass(frozen=True)
class Operand:
    """A warp's strips of W or of X, by the addresses of a lane's first words in the first stage."""

    strips: int
    stages: Buffer
    codes: PrimExpr
    scales: PrimExpr


@T.macro
def locate_operands(tiling: FP4Tiling, stages: Stages, coord: WarpCoord) -> tuple[Operand, Operand]:
    w = locate(stages.w, coord.strip, tiling.strips, coord)
    x = locate(stages.x, coord.frag // 2, tiling.token_frags // 2, coord)
    return w, x


@T.macro
def locate(stages: Buffer, first: PrimExpr, strips: int, coord: WarpCoord) -> Operand:
    """The four lanes of a quad share the scales of two strips: an MMA says whose it wants."""
    atom, lane = coord.atom * ATOM_WORDS, coord.lane
    strip = first + lane // 2 % min(strips, 2)
    codes = once(kept(shared_address(stages[0, first, atom + code_word(lane)])))
    scales = once(kept(shared_address(stages[0, strip, atom + scale_word(lane, lane % 2)])))
    return Operand(strips, stages, codes, scales)


@T.macro
def read_operand(operand: Operand, stage: PrimExpr, atom: PrimExpr) -> tuple[Buffer, Buffer]:
    """A lane's codes of one atom in each strip, and its word of scales for every two strips."""
    strip_bytes = operand.stages.shape[2] * 4
    offset = stage * operand.stages.shape[1] * strip_bytes + atom * ATOM_BYTES
    codes = T.alloc_local((operand.strips, 4), T.int32)
    scales = T.alloc_local(((operand.strips + 1) // 2,), T.int32)
    for s in T.unroll(operand.strips):
        at = offset + s * strip_bytes
        load_shared(codes[s, 0], operand.codes + at, 16)
        if s % 2 == 0:
            load_shared(scales[s // 2], operand.scales + at, 4)
    return codes, scales


@T.macro
def multiply_stage(
    tiling: FP4Tiling, stage: PrimExpr, operands: tuple[Operand, Operand], acc: Buffer
) -> None:
    for atom in T.unroll(tiling.k_atoms):
        w_codes, w_scales = read_operand(operands[0], stage, atom)
        x_codes, x_scales = read_operand(operands[1], stage, atom)
        for s in T.unroll(tiling.strips):
            for frag in T.unroll(tiling.token_frags):
                call(
                    "block_scaled_mma",
                    T.access_ptr(acc[acc_offset(tiling, s, frag)], "rw", 4),
                    *(w_codes[s, word] for word in (0, 1, 2, 3)),
                    *(w_scales[s // 2], s % 2),
                    *(x_codes[frag // 2, token_word(0, frag % 2, half)] for half in (0, 1)),
                    *(x_scales[frag // 4], frag % 4),
                )
    # The stage is released next. TMA refills it through the async proxy, which the barrier alone
    # does not order after shared-memory loads that are still in flight.
    T.fence_proxy_async()
