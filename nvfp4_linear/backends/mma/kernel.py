"""The `mma` kernel: Y = X W^T x global scale + bias with 16-bit activations, from Ampere on.

It computes Y^T = W X^T, so that a batch of 8 fills an MMA. Blocks are persistent. For each K tile
of each work tile, in the loops of mainloop.py:

    producer warpgroup    load_stage        cp.async of X and W into a stage
    consumer warps        multiply_stage    read, decode (decode.py), mma.sync
"""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import tilelang.language as T
from tvm.tirx import Buffer, PrimExpr, PrimFunc

from nvfp4_linear.backends.cuda.compiler import call, prelude
from nvfp4_linear.backends.cuda.intrinsics import MMA_TYPES
from nvfp4_linear.backends.cuda.pipeline import Pipeline, alloc_pipeline
from nvfp4_linear.backends.cuda.schedule import Problem, Schedule
from nvfp4_linear.backends.cuda.scheduler import (
    ExpertMap,
    TileScheduler,
    WorkTile,
    make_scheduler,
)
from nvfp4_linear.backends.cuda.tiling import WARP, WARPGROUP
from nvfp4_linear.backends.mma.decode import OPERAND_SCALE, decode_word, row_scales
from nvfp4_linear.backends.mma.layout import ATOM, ATOM_WORDS, STRIP, code_word
from nvfp4_linear.backends.mma.mainloop import Output, consume, produce, read_atoms
from nvfp4_linear.backends.mma.tiling import MMA_TOKENS, WarpCoord, WarpTiling, acc_offset

PRELUDE = prelude(Path(__file__).with_suffix(".cuh"))


def program(tiling: WarpTiling, dtype: str, arch: str) -> PrimFunc:
    tokens, columns, rows, down, across = T.dynamic("tokens, columns, rows, down, across")
    scales, biases, groups, slots, watched = T.dynamic("scales, biases, groups, slots, watched")

    @T.prim_func
    def nvfp4_mma(
        X: T.Tensor((tokens, columns), dtype),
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
    ) -> None:
        with T.Kernel(workers, threads=tiling.threads, prelude=PRELUDE) as block:
            pipeline = alloc_pipeline(tiling, tiling.stages, WARPGROUP, Stalled)
            stages = alloc_stages(tiling, pipeline, dtype)
            schedule = Schedule(workers, split_tiles, span, share)
            problem, experts = Problem(tokens, rows, columns), ExpertMap(Groups)
            scheduler = make_scheduler(tiling, arch, problem, schedule, block, tile_tokens, experts)
            T.sync_threads()
            if T.get_thread_binding() >= tiling.consumers:
                load = partial(load_stage, tiling, stages, scheduler, X, W)
                produce(tiling, arch, pipeline, scheduler, load, WARPGROUP)
                call("await_copies")  # a thread must outlive its last arrival
            else:
                output = Output(lambda _: OPERAND_SCALE, Scale, Bias, Y)
                multiply = partial(multiply_stage, tiling, stages)
                consume(tiling, arch, pipeline, scheduler, multiply, output, Partials)

    return nvfp4_mma


_CHUNK_WORDS, _CHUNK_COLUMNS = 4, 8  # what one copy or load of 16 bytes moves


@dataclass(frozen=True)
class Stages:
    pipeline: Pipeline
    x: Buffer  # a stage is one [tokens, 64] panel for each atom across
    atoms: Buffer


@T.macro
def alloc_stages(tiling: WarpTiling, pipeline: Pipeline, dtype: str) -> Stages:
    x = T.alloc_shared((tiling.stages, tiling.stage_atoms, tiling.block_m, ATOM), dtype)
    stage_shape = (tiling.block_n // STRIP, tiling.stage_atoms * ATOM_WORDS)
    atoms = T.alloc_shared((tiling.stages, *stage_shape), T.int32)
    return Stages(pipeline, x, atoms)


def _panel_column(token: PrimExpr, chunk: PrimExpr) -> PrimExpr:
    """Odd tokens swap their halves, so that two tokens' same half lie in different banks."""
    return (chunk + token % 2 * 4) % 8 * _CHUNK_COLUMNS


@T.macro
def load_stage(
    tiling: WarpTiling,
    stages: Stages,
    scheduler: TileScheduler,
    X: Buffer,
    W: Buffer,
    stage: PrimExpr,
    work: WorkTile,
    k_tile: PrimExpr,
) -> None:
    """Atoms beyond W, and columns beyond X, arrive as zeros. Other tokens' rows are left stale."""
    thread = T.get_thread_binding() % WARPGROUP
    run = tiling.stage_atoms * ATOM_WORDS  # a warp takes a strip's words at a time
    for i in T.unroll(tiling.block_n // STRIP * WARP // WARPGROUP):
        strip = i * (WARPGROUP // WARP) + thread // WARP
        down = scheduler.first_strip(work, STRIP) + strip
        words_left = T.Select(down < W.shape[0], W.shape[1] * ATOM_WORDS - k_tile * run, 0)
        for j in T.unroll(T.ceildiv(run, WARP * _CHUNK_WORDS)):
            word = (j * WARP + thread % WARP) * _CHUNK_WORDS
            if word < run:
                target, source = stages.atoms[stage, strip, word], W[down, 0, k_tile * run + word]
                _copy(target, source, _CHUNK_WORDS, word < words_left)

    token_chunks = tiling.block_k // _CHUNK_COLUMNS
    chunk = thread % token_chunks
    column = k_tile * tiling.block_k + chunk * _CHUNK_COLUMNS
    for i in T.unroll(tiling.block_m * token_chunks // WARPGROUP):
        token = i * (WARPGROUP // token_chunks) + thread // token_chunks
        if token < T.min(scheduler.tile_tokens, X.shape[0] - work.token):
            panel_chunk = stages.x[stage, chunk // 8, token, _panel_column(token, chunk)]
            _copy(panel_chunk, X[work.token + token, column], _CHUNK_COLUMNS, column < X.shape[1])
    call("arrive_after_copies", stages.pipeline.full(stage))


def _copy(target: PrimExpr, source: PrimExpr, elements: int, is_there: PrimExpr) -> PrimExpr:
    pointers = T.access_ptr(target, "w", elements), T.access_ptr(source, "r", elements)
    return T.ptx_cp_async(*pointers, elements, is_there)


@T.macro
def multiply_stage(
    tiling: WarpTiling, stages: Stages, stage: PrimExpr, coord: WarpCoord, acc: Buffer
) -> None:
    """A lane's word holds eight columns, so it multiplies them by 16 bytes of a token."""
    dtype, g, t = stages.x.dtype, coord.lane // 4, coord.lane % 4
    operands = T.alloc_local((tiling.strips * 8,), T.uint32)
    x = T.alloc_local((_CHUNK_COLUMNS,), dtype)
    for across in T.unroll(tiling.k_atoms):
        atom = coord.atom + across
        w = read_atoms(stages.atoms, stage, coord.strip, tiling.strips, atom, coord.lane)
        for half in T.unroll(2):
            for s in T.unroll(tiling.strips):
                pair = row_scales(w.scales[s, 0], w.scales[s, 1], 2 * half + t // 2, dtype)
                for r in T.unroll(2):
                    decode_word(w.codes[s, code_word(0, half, r)], pair, r, operands, 8 * s, dtype)
            for frag in T.unroll(tiling.token_frags):
                token, column = (coord.frag + frag) * MMA_TOKENS + g, _panel_column(g, 4 * half + t)
                for i in T.vectorized(_CHUNK_COLUMNS):
                    x[i] = stages.x[stage, atom, token, column + i]
                for k in T.unroll(2):
                    for s in T.unroll(tiling.strips):
                        _mma(operands, 8 * s + 4 * k, x, 4 * k, acc, acc_offset(tiling, s, frag))


def _mma(
    weights: Buffer, at: PrimExpr, x: Buffer, column: PrimExpr, acc: Buffer, first: PrimExpr
) -> PrimExpr:
    kind = MMA_TYPES[str(x.dtype)]
    return T.ptx_mma(
        "float32", "m16n8k16", "row", "col", kind, kind, "fp32",
        weights.data, at, x.data, column, acc.data, first, False,
    )  # fmt: skip
