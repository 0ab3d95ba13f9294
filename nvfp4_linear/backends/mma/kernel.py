"""The `mma` kernel: Y = X W^T x scales + bias, in 16 bits from Ampere on and in FP8 from Ada on.

It computes Y^T = W X^T, so that a batch of 8 fills an MMA. Blocks are persistent. For each K tile
of each work tile, in the loops of mainloop.py:

    producer warpgroup    cp.async of X and W into a stage                  loads.py
    consumer warps        read, decode (decode.py), mma.sync                multiply_stage

The largest tiles leave no registers for producers, and their consumers load for themselves. On an
H100, each other instruction in these loops costs the MMAs about a clock, so addresses are `kept`.
"""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import tilelang.language as T
from tvm.tirx import Buffer, PrimExpr, PrimFunc

from nvfp4_linear.backends.cuda.compiler import E4M3_HEADER, call, prelude
from nvfp4_linear.backends.cuda.intrinsics import MMA_TYPES, kept, once, shared_address
from nvfp4_linear.backends.cuda.pipeline import alloc_pipeline
from nvfp4_linear.backends.cuda.schedule import Problem, Schedule
from nvfp4_linear.backends.cuda.scheduler import (
    ExpertMap,
    WorkTile,
    make_scheduler,
)
from nvfp4_linear.backends.cuda.tiling import WARPGROUP
from nvfp4_linear.backends.mma.decode import STEP_WORDS, TO_16_BITS, TO_FP8, Decoder
from nvfp4_linear.backends.mma.epilogue import Output
from nvfp4_linear.backends.mma.layout import ATOM_BYTES, ATOM_WORDS, CODE_WORDS
from nvfp4_linear.backends.mma.loads import CHUNK, start_loader, w_offset, x_offset
from nvfp4_linear.backends.mma.mainloop import (
    ACCESS_HEADER,
    StartLoader,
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
_FRAGS_AHEAD = 4  # of the next stage, that `load_and_multiply` reads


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
            memory = T.alloc_shared((tiling.stages * tiling.stage_bytes(tiling.block_m),), T.uint8)
            schedule = Schedule(workers, split_tiles, span, share)
            problem, experts = Problem(tokens, rows, columns), ExpertMap(Groups)
            scheduler = make_scheduler(tiling, arch, problem, schedule, block, tile_tokens, experts)
            loader = partial(start_loader, tiling, pipeline, memory, scheduler, X, W)
            T.sync_threads()
            if tiling.has_producers and T.get_thread_binding() >= tiling.consumers:
                produce(tiling, arch, pipeline, scheduler, loader, WARPGROUP)
            else:
                fp8_terms = (T.view(TokenScale, (scaled,)), Exponents) if is_fp8 else ()
                output = Output(Y, Scale, Bias, decoder.gain, *fp8_terms)
                multiply = partial(multiply_stage, tiling)
                find = partial(start_reader, tiling, decoder, mma_type, memory)
                alone = partial(load_and_multiply, tiling, loader)
                consume(tiling, arch, pipeline, scheduler, find, multiply, output, Partials, alone)
            call("await_copies<0>")  # a thread must outlive its last arrival

    return nvfp4_mma


@dataclass(frozen=True)
class Reader:
    """The addresses of a lane's first words in stage 0, and the registers that it reads into."""

    decoder: Decoder
    mma_type: str
    codes_at: PrimExpr
    scales_at: PrimExpr
    x_at: Buffer  # for each step of an atom
    codes: Buffer
    scales: Buffer
    operands: Buffer
    x: Buffer  # [fragment, word]


@T.macro
def start_reader(
    tiling: WarpTiling, decoder: Decoder, mma_type: str, memory: Buffer, coord: WarpCoord
) -> Reader:
    atom, g, t = w_offset(tiling, coord.strip, coord.atom), coord.lane // 4, coord.lane % 4
    scale = CODE_WORDS * 4 + coord.lane // decoder.scale_sharers * decoder.scale_bytes
    codes_at = once(kept(shared_address(memory[atom + coord.lane * CHUNK])))
    scales_at = once(kept(shared_address(memory[atom + scale])))
    x_at = T.alloc_local((tiling.atom_steps,), T.int32)
    for step in T.unroll(tiling.atom_steps):
        chunk = x_offset(tiling, coord.atom, coord.frag * MMA_TOKENS + g, decoder.chunk(step, t))
        x_at[step] = kept(shared_address(memory[chunk]))
    codes, scales = (T.alloc_local((tiling.strips, words), T.uint32) for words in (4, 2))
    operands = T.alloc_local((tiling.strips * STEP_WORDS,), T.uint32)
    x = T.alloc_local((tiling.token_frags, 4), T.uint32)
    return Reader(decoder, mma_type, codes_at, scales_at, x_at, codes, scales, operands, x)


@T.macro
def multiply_stage(tiling: WarpTiling, stage: PrimExpr, reader: Reader, acc: Buffer) -> None:
    """Without producers, `load_and_multiply` has begun the first step."""
    for atom in T.unroll(tiling.k_atoms):
        for step in T.unroll(tiling.atom_steps):
            is_begun = not tiling.has_producers and atom + step == 0
            if step == 0 and not is_begun:
                read_weights(tiling, reader, stage, atom)
            if not is_begun:
                decode(tiling, reader, step)
            for frag in T.unroll(tiling.token_frags):
                if frag == reader.decoder.frags_in_flight and not tiling.has_producers:
                    T.sync_warp()  # which no load is moved across
                if not is_begun or frag >= _FRAGS_AHEAD:
                    read_tokens(tiling, reader, stage, atom, step, frag)
                if reader.mma_type == "e4m3":
                    multiply_and_promote(tiling, reader, acc, frag)
                else:
                    for k in T.unroll(2):
                        for s in T.unroll(tiling.strips):
                            _mma(reader, s, frag, k, acc, acc_offset(tiling, s, frag))


@T.macro
def load_and_multiply(
    tiling: WarpTiling, loader: StartLoader, work: WorkTile, reader: Reader, acc: Buffer
) -> None:
    """The main loop of consumers that load for themselves.

    Its barrier keeps the warps in step, so none hides another's wait for its first operands.
    Instead each fetches them among the last MMAs of the stage before.
    """
    load, stage = loader(work), once(0)
    await_stage(0)  # the last work tile's copies and reads have ended
    for ahead in T.unroll(tiling.stages, unroll_factor=1):
        load(ahead, work.k_begin + ahead)
    await_stage(tiling.stages - 1)
    read_ahead(tiling, reader, stage)
    decode(tiling, reader, 0)
    later = once(work.k_begin + tiling.stages)
    while later < work.k_end + tiling.stages:
        multiply_stage(tiling, stage, reader, acc)
        await_stage(tiling.stages - 2)
        free = once(stage)
        stage = T.Select(stage == tiling.stages - 1, 0, stage + 1)
        read_ahead(tiling, reader, stage)
        load(free, later)
        decode(tiling, reader, 0)
        later += 1


@T.macro
def await_stage(in_flight: int) -> None:
    """Until every thread is here, and all but the last `in_flight` stages have landed."""
    call(f"await_copies<{in_flight}>")
    T.sync_threads()


@T.macro
def read_ahead(tiling: WarpTiling, reader: Reader, stage: PrimExpr) -> None:
    read_weights(tiling, reader, stage, 0)
    for frag in T.unroll(_FRAGS_AHEAD):
        read_tokens(tiling, reader, stage, 0, 0, frag)


@T.macro
def read_weights(tiling: WarpTiling, reader: Reader, stage: PrimExpr, atom: PrimExpr) -> None:
    offset = stage * tiling.stage_bytes(tiling.block_m)
    for s in T.unroll(tiling.strips):
        at = offset + (s * tiling.stage_atoms + atom) * ATOM_BYTES
        load_shared(reader.scales[s, 0], reader.scales_at + at, reader.decoder.scale_bytes)
        load_shared(reader.codes[s, 0], reader.codes_at + at, CHUNK)
        reader.scales[s, 0] = reader.decoder.widen_scales(reader.scales[s, 0], reader.mma_type)


def read_tokens(
    tiling: WarpTiling,
    reader: Reader,
    stage: PrimExpr,
    atom: PrimExpr,
    step: PrimExpr,
    frag: PrimExpr,
) -> PrimExpr:
    at = stage * tiling.stage_bytes(tiling.block_m) + x_offset(tiling, atom, frag * MMA_TOKENS, 0)
    return load_shared(reader.x[frag, 0], reader.x_at[step] + at, CHUNK)


@T.macro
def decode(tiling: WarpTiling, reader: Reader, step: PrimExpr) -> None:
    for s in T.unroll(tiling.strips):
        reader.decoder.decode(
            reader.codes, reader.scales, s, step, reader.operands, reader.mma_type
        )


@T.macro
def multiply_and_promote(tiling: WarpTiling, reader: Reader, acc: Buffer, frag: PrimExpr) -> None:
    """Ada's FP8 MMA keeps only about 14 bits of its running sum, so that starts anew each atom."""
    short = T.alloc_local((4,), T.float32)
    for s in T.unroll(tiling.strips):
        for i in T.unroll(4):
            short[i] = 0
        for k in T.unroll(2):
            _mma(reader, s, frag, k, short, 0)
        for i in T.unroll(4):
            acc[acc_offset(tiling, s, frag) + i] += short[i]


def _mma(
    reader: Reader, s: PrimExpr, frag: PrimExpr, k: PrimExpr, acc: Buffer, first: PrimExpr
) -> PrimExpr:
    """The `k`th of a step, for strip `s`."""
    kind = reader.mma_type
    return T.ptx_mma(
        "float32", f"m16n8k{32 if kind == 'e4m3' else 16}", "row", "col", kind, kind, "fp32",
        reader.operands.data, s * STEP_WORDS + 4 * k,
        reader.x.data, 4 * frag + 2 * k,
        acc.data, first, False,
    )  # fmt: skip
