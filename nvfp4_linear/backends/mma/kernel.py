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
from nvfp4_linear.backends.cuda.intrinsics import MMA_TYPES, kept, once, shared_address, thread_anew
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
    load_shared,
    produce,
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
_FRAGS_IN_FLIGHT = 12  # ptxas would load all 16 at once, and spill for it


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
                produce(tiling, arch, pipeline, scheduler, loader, WARPGROUP)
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

    height: int  # the rows of a K tile ...
    width: int  # ... and the bytes of each
    lanes: int
    rows: int
    row: PrimExpr
    byte: PrimExpr

    @classmethod
    def of(cls, loaders: int, thread: PrimExpr, height: int, width: int, run: int) -> Self:
        """Neighbours take at least a `run` of bytes together."""
        lanes = max(loaders // height, run // CHUNK)
        place = thread % loaders // lanes, thread % lanes * CHUNK
        return cls(height, width, lanes, loaders // lanes, *place)


@dataclass(frozen=True)
class Copy:
    """A thread's share of X or W, for one work tile. All is counted from its first chunk."""

    share: Share
    target: PrimExpr  # in stage 0
    source: PrimExpr  # in K tile 0
    row_bytes: PrimExpr
    rows_left: PrimExpr
    bytes_left: PrimExpr


@T.macro
def start_copy(
    share: Share, target: BufferLoad, source: BufferLoad, rows: PrimExpr, row_bytes: PrimExpr
) -> Copy:
    """Keeping these in registers halves the instructions of each `load_stage`."""
    pointer = T.alloc_var(T.int64)
    pointer = kept(T.call_extern("int64", "reinterpret_cast<int64_t>", T.access_ptr(source, "r")))
    rows_left, bytes_left = once(kept(rows - share.row)), once(kept(row_bytes - share.byte))
    address = once(kept(shared_address(target)))
    return Copy(share, address, pointer, row_bytes, rows_left, bytes_left)


@T.macro
def start_loader(
    tiling: WarpTiling,
    stages: Stages,
    scheduler: TileScheduler,
    X: Buffer,
    W: Buffer,
    work: WorkTile,
) -> LoadStage:
    share_of, size = partial(Share.of, tiling.loaders, thread_anew()), tiling.x_bytes
    x = share_of(tiling.block_m, tiling.block_k * size, ATOM * size)
    x_first = x_offset(tiling, x.byte // (ATOM * size), x.row, x.byte % (ATOM * size) // CHUNK)
    x_source, count = X[work.token + x.row, x.byte // size], scheduler.token_count(work)
    tokens = start_copy(x, stages.memory[x_first], x_source, count, X.shape[1] * size)

    w = share_of(tiling.block_n // STRIP, tiling.stage_atoms * ATOM_BYTES, LINE)
    w_first, strip = w_offset(tiling, w.row, 0) + w.byte, scheduler.first_strip(work, STRIP)
    w_source, strips = W[strip + w.row, 0, w.byte // 4], W.shape[0] - strip
    weights = start_copy(w, stages.memory[w_first], w_source, strips, W.shape[1] * ATOM_BYTES)
    return partial(load_stage, tiling, stages.pipeline, tokens, weights)


@T.macro
def load_stage(
    tiling: WarpTiling, pipeline: Pipeline, x: Copy, w: Copy, stage: PrimExpr, k_tile: PrimExpr
) -> None:
    """What lies beyond W, or beyond the tile's tokens in X, arrives as zeros."""
    offset = stage * tiling.stage_bytes(tiling.block_m)
    copy_rows(w, offset, k_tile, w.share.width, 1)
    copy_rows(x, offset, k_tile, ATOM * tiling.x_bytes, tiling.block_m)  # by whole atoms
    call("arrive_after_copies", pipeline.full(stage))


@T.macro
def copy_rows(copy: Copy, offset: PrimExpr, k_tile: PrimExpr, row_step: int, spread: int) -> None:
    """In the stage, rows lie `row_step` apart, and a thread's chunks `spread` times as far."""
    share, moved = copy.share, k_tile * copy.share.width
    for j in T.unroll(T.ceildiv(share.width, share.lanes * CHUNK)):
        byte = j * share.lanes * CHUNK
        if share.byte < T.min(share.lanes * CHUNK, share.width - byte):
            left = once(T.Select(moved + byte < copy.bytes_left, copy.rows_left, 0))
            for i in T.unroll(share.height // share.rows):
                row = i * share.rows
                at = copy.target + offset + row * row_step + byte * spread
                ahead = T.int64(row) * copy.row_bytes + moved
                call("copy_chunk", at, copy.source, ahead, byte, row < left)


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
    codes = once(kept(shared_address(stages.memory[atom + coord.lane * CHUNK])))
    scales = once(kept(shared_address(stages.memory[atom + scale])))
    x = T.alloc_local((tiling.atom_steps,), T.int32)
    for step in T.unroll(tiling.atom_steps):
        chunk = x_offset(tiling, coord.atom, coord.frag * MMA_TOKENS + g, decoder.chunk(step, t))
        x[step] = kept(shared_address(stages.memory[chunk]))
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
                if frag == _FRAGS_IN_FLIGHT:
                    T.sync_warp()  # which no load is moved across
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
