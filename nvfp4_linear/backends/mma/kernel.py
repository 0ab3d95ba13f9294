"""The `mma` kernel: Y = X W^T x scales + bias, in 16 bits from Ampere on and in FP8 from Ada on.

It computes Y^T = W X^T, so that a batch of 8 fills an MMA. Blocks are persistent. For each K tile
of each work tile, in the loops of mainloop.py:

    producer warpgroup    load_stage        cp.async of X and W into a stage
    consumer warps        multiply_stage    read, decode (decode.py), mma.sync

The largest tiles have no producers: each consumer loads a share of a later stage as it multiplies.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

import tilelang.language as T
from tvm.tirx import Buffer, BufferLoad, PrimExpr, PrimFunc

from nvfp4_linear.backends.cuda.compiler import E4M3_HEADER, call, prelude
from nvfp4_linear.backends.cuda.intrinsics import MMA_TYPES, once
from nvfp4_linear.backends.cuda.pipeline import Pipeline, alloc_pipeline
from nvfp4_linear.backends.cuda.schedule import Problem, Schedule
from nvfp4_linear.backends.cuda.scheduler import (
    ExpertMap,
    TileScheduler,
    WorkTile,
    make_scheduler,
)
from nvfp4_linear.backends.cuda.tiling import WARPGROUP
from nvfp4_linear.backends.mma.decode import STEP_WORDS, TO_16_BITS, TO_FP8, Decoder
from nvfp4_linear.backends.mma.epilogue import Output
from nvfp4_linear.backends.mma.layout import ATOM, ATOM_BYTES, ATOM_WORDS, CODE_WORDS, STRIP
from nvfp4_linear.backends.mma.mainloop import (
    ACCESS_HEADER,
    LoadStage,
    consume,
    lane_address,
    load_shared,
    produce,
    thread_anew,
)
from nvfp4_linear.backends.mma.tiling import (
    MMA_TOKENS,
    FP8Tiling,
    WarpCoord,
    WarpTiling,
    acc_offset,
)

PRELUDE = prelude(E4M3_HEADER, ACCESS_HEADER, Path(__file__).with_suffix(".cuh"))
CHUNK = 16  # the bytes that one copy or load moves
LINE = 128  # the bytes of a cache line


def program(tiling: WarpTiling, dtype: str, arch: str, decoder: Decoder | None = None) -> PrimFunc:
    is_fp8 = isinstance(tiling, FP8Tiling)
    x_dtype, mma_type = ("uint8", "e4m3") if is_fp8 else (dtype, MMA_TYPES[dtype])
    decoder = decoder or (TO_FP8 if is_fp8 else TO_16_BITS)
    tokens, columns, rows, down, across = T.dynamic("tokens, columns, rows, down, across")
    scales, biases, groups, slots, watched = T.dynamic("scales, biases, groups, slots, watched")
    exponents, scaled = T.dynamic("exponents, scaled")

    @T.prim_func
    def nvfp4_mma(
        X: T.Tensor((tokens, columns), x_dtype),
        W: T.Tensor((down, across, ATOM_WORDS), T.int32),
        Exponents: T.Tensor((exponents, 1), T.uint8),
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
        TokenScale: T.Tensor((scaled, 1), T.float32),
    ) -> None:
        with T.Kernel(workers, threads=tiling.threads, prelude=PRELUDE) as block:
            pipeline = alloc_pipeline(tiling, tiling.stages, tiling.loaders, Stalled)
            stages = alloc_stages(tiling, pipeline)
            schedule = Schedule(workers, split_tiles, span, share)
            problem, experts = Problem(tokens, rows, columns), ExpertMap(Groups)
            scheduler = make_scheduler(tiling, arch, problem, schedule, block, tile_tokens, experts)
            loader = partial(start_loader, tiling, stages, scheduler, X, W)
            T.sync_threads()
            if tiling.has_producers and T.get_thread_binding() >= tiling.consumers:
                produce(tiling, arch, pipeline, scheduler, loader(), WARPGROUP)
            else:
                fp8_terms = (T.view(TokenScale, (scaled,)), Exponents) if is_fp8 else ()
                output = Output(Y, Scale, Bias, decoder.gain, *fp8_terms)
                multiply = partial(multiply_stage, tiling, decoder, mma_type)
                find = partial(start_reader, tiling, decoder, stages)
                consume(tiling, arch, pipeline, scheduler, find, multiply, output, Partials, loader)
            call("await_copies")  # a thread must outlive its last arrival

    return nvfp4_mma


@dataclass(frozen=True)
class Stages:
    pipeline: Pipeline
    memory: Buffer  # a stage is X as [atom, token, chunk], then W as [strip, atom]; in bytes


@T.macro
def alloc_stages(tiling: WarpTiling, pipeline: Pipeline) -> Stages:
    memory = T.alloc_shared((tiling.stages * tiling.stage_bytes(tiling.block_m),), T.uint8)
    return Stages(pipeline, memory)


def x_offset(tiling: WarpTiling, atom: PrimExpr, token: PrimExpr, chunk: PrimExpr) -> PrimExpr:
    """In 16 bits, odd tokens move their chunks, so that two quads read different banks."""
    if tiling.x_bytes == 2:
        chunk = chunk ^ token % 2 * 5
    return (atom * tiling.block_m + token) * ATOM * tiling.x_bytes + chunk * CHUNK


def w_offset(tiling: WarpTiling, strip: PrimExpr, atom: PrimExpr) -> PrimExpr:
    first = x_offset(tiling, tiling.stage_atoms, 0, 0)
    return first + (strip * tiling.stage_atoms + atom) * ATOM_BYTES


@dataclass(frozen=True)
class Share:
    """A thread copies every `lanes`th chunk of a row, and likewise of every `rows`th row after it.

    A row is a token or a strip. All of a thread's addresses are then constant steps apart.
    """

    lanes: int
    rows: int
    row: PrimExpr
    chunk: PrimExpr

    @classmethod
    def of(cls, tiling: WarpTiling, thread: PrimExpr, height: int, least_lanes: int) -> Self:
        lanes = max(tiling.loaders // height, least_lanes)
        return cls(lanes, tiling.loaders // lanes, thread % tiling.loaders // lanes, thread % lanes)


@dataclass(frozen=True)
class Loader:
    """A thread's shares, with the addresses of their first chunks in stage 0."""

    pipeline: Pipeline
    x: Share
    w: Share
    x_target: PrimExpr
    w_target: PrimExpr


@T.macro
def start_loader(
    tiling: WarpTiling, stages: Stages, scheduler: TileScheduler, X: Buffer, W: Buffer
) -> LoadStage:
    thread, atom_chunks = thread_anew(), ATOM * tiling.x_bytes // CHUNK
    x = Share.of(tiling, thread, tiling.block_m, atom_chunks)
    w = Share.of(tiling, thread, tiling.block_n // STRIP, LINE // CHUNK)
    first = x_offset(tiling, x.chunk // atom_chunks, x.row, x.chunk % atom_chunks)
    x_target = once(lane_address(stages.memory[first]))
    w_target = once(lane_address(stages.memory[w_offset(tiling, w.row, 0) + w.chunk * CHUNK]))
    loader = Loader(stages.pipeline, x, w, x_target, w_target)
    return partial(load_stage, tiling, scheduler, loader, X, W)


@T.macro
def load_stage(
    tiling: WarpTiling,
    scheduler: TileScheduler,
    loader: Loader,
    X: Buffer,
    W: Buffer,
    stage: PrimExpr,
    work: WorkTile,
    k_tile: PrimExpr,
) -> None:
    """What lies beyond W, or beyond the tile's tokens in X, arrives as zeros."""
    offset, strip = stage * tiling.stage_bytes(tiling.block_m), scheduler.first_strip(work, STRIP)
    copy_weights(tiling, loader.w, loader.w_target + offset, W, strip, k_tile)
    count = scheduler.token_count(work)
    copy_tokens(tiling, loader.x, loader.x_target + offset, X, work.token, count, k_tile)
    call("arrive_after_copies", loader.pipeline.full(stage))


@T.macro
def copy_weights(
    tiling: WarpTiling, share: Share, target: PrimExpr, W: Buffer, first: PrimExpr, k_tile: PrimExpr
) -> None:
    run, own = tiling.stage_atoms * ATOM_BYTES, share.chunk * CHUNK
    for i in T.unroll(tiling.block_n // STRIP // share.rows):
        strip, moved = first + share.row + i * share.rows, k_tile * run
        left = once(T.Select(strip < W.shape[0], W.shape[1] * ATOM_BYTES - own, 0) - moved)
        for j in T.unroll(T.ceildiv(run, share.lanes * CHUNK)):
            byte = j * share.lanes * CHUNK
            if share.chunk < T.min(share.lanes, (run - byte) // CHUNK):
                at = target + i * share.rows * run + byte
                _copy(at, W[strip, 0, own // 4], moved, byte, byte < left)


@T.macro
def copy_tokens(
    tiling: WarpTiling,
    share: Share,
    target: PrimExpr,
    X: Buffer,
    first: PrimExpr,
    count: PrimExpr,
    k_tile: PrimExpr,
) -> None:
    size, start = tiling.x_bytes, k_tile * tiling.block_k
    width, own = share.lanes * CHUNK // size, share.chunk * (CHUNK // size)
    for j in T.unroll(tiling.block_k // width):
        left = once(T.Select(start + j * width + own < X.shape[1], count - share.row, 0))
        for i in T.unroll(tiling.block_m // share.rows):
            ahead = i * share.rows
            at = target + (j * width * tiling.block_m + ahead * ATOM) * size
            moved = T.int64(ahead) * (X.shape[1] * size) + start * size
            _copy(at, X[first + share.row, own], moved, j * width * size, ahead < left)


def _copy(
    target: PrimExpr, base: BufferLoad, moved: PrimExpr, fixed: PrimExpr, is_there: PrimExpr
) -> PrimExpr:
    return call("copy_chunk", target, T.access_ptr(base, "r"), moved, fixed, is_there)


@dataclass(frozen=True)
class Reader:
    """The addresses of a lane's first words in stage 0."""

    codes: PrimExpr
    scales: PrimExpr
    x: Buffer  # for each step of an atom


@T.macro
def start_reader(tiling: WarpTiling, decoder: Decoder, stages: Stages, coord: WarpCoord) -> Reader:
    atom, g, t = w_offset(tiling, coord.strip, coord.atom), coord.lane // 4, coord.lane % 4
    scale = CODE_WORDS * 4 + coord.lane // decoder.scale_sharers * decoder.scale_bytes
    codes = once(lane_address(stages.memory[atom + coord.lane * CHUNK]))
    scales = once(lane_address(stages.memory[atom + scale]))
    x = T.alloc_local((tiling.atom_steps,), T.int32)
    for step in T.unroll(tiling.atom_steps):
        chunk = x_offset(tiling, coord.atom, coord.frag * MMA_TOKENS + g, decoder.chunk(step, t))
        x[step] = lane_address(stages.memory[chunk])
    return Reader(codes, scales, x)


@T.macro
def multiply_stage(
    tiling: WarpTiling,
    decoder: Decoder,
    mma_type: str,
    stage: PrimExpr,
    reader: Reader,
    acc: Buffer,
    load_ahead: Callable[[], None],
) -> None:
    codes, scales = (T.alloc_local((tiling.strips, words), T.uint32) for words in (4, 2))
    operands = T.alloc_local((tiling.strips * STEP_WORDS,), T.uint32)
    x, offset = T.alloc_local((4,), T.uint32), stage * tiling.stage_bytes(tiling.block_m)
    for atom in T.unroll(tiling.k_atoms):
        for s in T.unroll(tiling.strips):
            at = offset + (s * tiling.stage_atoms + atom) * ATOM_BYTES
            load_shared(scales[s, 0], reader.scales + at, decoder.scale_bytes)
            load_shared(codes[s, 0], reader.codes + at, CHUNK)
        for step in T.unroll(tiling.atom_steps):
            if atom * tiling.atom_steps + step == tiling.loading_step:
                load_ahead()  # before the operands take up registers
            for s in T.unroll(tiling.strips):
                decoder.decode(codes, scales, s, step, operands, mma_type)
            for frag in T.unroll(tiling.token_frags):
                at = offset + x_offset(tiling, atom, frag * MMA_TOKENS, 0)
                load_shared(x[0], reader.x[step] + at, CHUNK)
                if mma_type == "e4m3":
                    multiply_and_promote(tiling, operands, x, acc, frag)
                else:
                    for k in T.unroll(2):
                        for s in T.unroll(tiling.strips):
                            _mma(mma_type, operands, s, x, k, acc, acc_offset(tiling, s, frag))


@T.macro
def multiply_and_promote(
    tiling: WarpTiling, operands: Buffer, x: Buffer, acc: Buffer, frag: PrimExpr
) -> None:
    """Ada's FP8 MMA keeps only about 14 bits of its running sum, so that starts anew each atom."""
    short = T.alloc_local((4,), T.float32)
    for s in T.unroll(tiling.strips):
        for i in T.unroll(4):
            short[i] = 0
        for k in T.unroll(2):
            _mma("e4m3", operands, s, x, k, short, 0)
        for i in T.unroll(4):
            acc[acc_offset(tiling, s, frag) + i] += short[i]


def _mma(
    kind: str, operands: Buffer, s: PrimExpr, x: Buffer, k: PrimExpr, acc: Buffer, first: PrimExpr
) -> PrimExpr:
    """The `k`th of a step, for strip `s`."""
    return T.ptx_mma(
        "float32", f"m16n8k{32 if kind == 'e4m3' else 16}", "row", "col", kind, kind, "fp32",
        operands.data, s * STEP_WORDS + 4 * k, x.data, 2 * k, acc.data, first, False,
    )  # fmt: skip
