"""The stages in shared memory, and the consumers' loop over them: read, decode and WGMMA."""

from dataclasses import dataclass

import tilelang.language as T
from tvm.tirx import Buffer, BufferLoad, PrimExpr

from nvfp4_linear.backends.cuda.compiler import call
from nvfp4_linear.backends.cuda.intrinsics import kept, once, pick_bytes, shared_address, widen
from nvfp4_linear.backends.cuda.pipeline import (
    Pipeline,
    PipelineState,
    advance,
    alloc_pipeline,
    consumer_try_wait,
    consumer_wait,
    start_state,
)
from nvfp4_linear.backends.cuda.scheduler import WorkTile
from nvfp4_linear.backends.hopper.decode import OPERAND_WORDS, Decoder, decoder_for
from nvfp4_linear.backends.hopper.layout import ATOM, ATOM_WORDS, CODE_WORDS
from nvfp4_linear.backends.hopper.tiling import (
    PANEL_BYTES,
    PANEL_MMAS,
    FP8Tiling,
    HopperCoord,
    HopperTiling,
)

_PROMOTION = 4096  # columns that FP8 WGMMA adds up by itself
_STAGGER = 256  # columns by which neighbouring warpgroups promote apart


@dataclass(frozen=True)
class Stages:
    pipeline: Pipeline
    x: Buffer  # [stage and panel, token, column]
    atoms: Buffer  # the words of [stage, row group, atom]


@T.macro
def alloc_stages(tiling: HopperTiling, x_dtype: str, Stalled: Buffer) -> Stages:
    pipeline = alloc_pipeline(tiling, tiling.stages, 1, Stalled)
    panel = tiling.block_m, PANEL_BYTES // tiling.x_bytes
    x = T.alloc_shared((tiling.stages * tiling.stage_panels, *panel), x_dtype)
    atoms = T.alloc_shared((first_word(tiling, tiling.stages, 0, 0),), T.uint32)
    return Stages(pipeline, x, atoms)


def first_word(tiling: HopperTiling, stage: PrimExpr, group: PrimExpr, atom: PrimExpr) -> PrimExpr:
    return ((stage * tiling.row_groups + group) * tiling.stage_atoms + atom) * ATOM_WORDS


@dataclass(frozen=True)
class Reader:
    """A consumer thread's view of the pipeline. The addresses are of its share of stage 0."""

    pipeline: Pipeline
    state: PipelineState
    decoder: Decoder
    x: PrimExpr  # a WGMMA descriptor
    codes: PrimExpr
    scales: PrimExpr


@T.macro
def start_reader(tiling: HopperTiling, stages: Stages, coord: HopperCoord) -> Reader:
    decoder, atoms = decoder_for(str(stages.x.dtype)), shared_address(stages.atoms[0])
    first = first_word(tiling, 0, coord.row_group, coord.k_group * tiling.k_atoms) * 4
    scale = CODE_WORDS * 4 + coord.thread // decoder.scale_sharers * decoder.scale_bytes
    codes = once(kept(atoms + (first + coord.thread * 16)))
    scales = once(kept(atoms + (first + scale)))
    x = T.alloc_var(T.uint64)
    x = describe_panels(stages.x, coord.k_group * tiling.k_panels * tiling.block_m)
    return Reader(stages.pipeline, start_state(is_producer=False), decoder, x, codes, scales)


@T.macro
def read_stage(
    tiling: HopperTiling, reader: Reader, codes: Buffer, scales: Buffer, is_full: PrimExpr
) -> None:
    """Load this thread's words of the stage's atoms, if it `is_full`."""
    for atom in T.unroll(tiling.k_atoms):
        offset = first_word(tiling, reader.state.stage, 0, atom) * 4
        _load_shared(scales[atom, 0], reader.scales + offset, reader.decoder.scale_bytes, is_full)
        _load_shared(codes[atom, 0], reader.codes + offset, 16, is_full)


def _load_shared(target: BufferLoad, address: PrimExpr, size: int, condition: PrimExpr) -> PrimExpr:
    words = T.access_ptr(target, "r")  # "w" adds a fence
    return call(f"load_shared<{size}>", words, address, condition)


@T.macro
def mainloop(tiling: HopperTiling, reader: Reader, k_tiles: PrimExpr, acc: Buffer) -> None:
    """Multiply the next `k_tiles`, in runs that go on for as long as the next stage is full.

    One batch of WGMMAs is decoded while the one before runs. A warp stands still while it issues
    them, so it tests the next stage before the last batch's decode, and reads it before the issue.
    """
    pipeline, state, last_batch = reader.pipeline, reader.state, tiling.batches - 1
    codes = T.alloc_local((tiling.k_atoms, 4), T.uint32)
    scales = T.alloc_local((tiling.k_atoms, 2), T.uint32)
    operands = T.alloc_local((2 * tiling.batch * OPERAND_WORDS,), T.uint32)
    left, last_stage = once(k_tiles), once(-1)
    T.warpgroup_fence_operand(acc, num_regs=tiling.acc_size)  # or ptxas serializes the WGMMAs
    while left > 0:
        consumer_wait(pipeline, state)
        read_stage(tiling, reader, codes, scales, True)
        is_full, goes_on = T.alloc_var(T.bool), T.alloc_var(T.bool, init=True)
        while goes_on:  # which must hold at first, or ptxas copies the accumulators
            left -= 1
            x = T.alloc_var(T.uint64)
            x = offset_panels(reader.x, state.stage * tiling.stage_panels * tiling.block_m)
            for batch in T.unroll(tiling.batches):
                if batch == last_batch:
                    last_stage = state.stage
                    advance(pipeline, state)
                    is_full = consumer_try_wait(pipeline, state)
                decode_batch(tiling, reader.decoder, batch, codes, scales, operands)
                if batch == last_batch:
                    read_stage(tiling, reader, codes, scales, is_full)
                issue_batch(tiling, reader.decoder, batch, operands, x, acc)
                T.warpgroup_wait(1)
                if batch == 0:  # the last stage's last batch has now ended
                    call("warp_arrive", pipeline.empty(last_stage), last_stage >= 0)
            goes_on = is_full and left > 0
    T.warpgroup_wait(0)
    T.warpgroup_fence_operand(acc, num_regs=tiling.acc_size)
    call("warp_arrive", pipeline.empty(last_stage), True)


@T.macro
def decode_batch(
    tiling: HopperTiling,
    decoder: Decoder,
    batch: PrimExpr,
    codes: Buffer,
    scales: Buffer,
    operands: Buffer,
) -> None:
    for mma in T.unroll(batch * tiling.batch, (batch + 1) * tiling.batch):
        atom, s = mma // decoder.atom_mmas, mma % decoder.atom_mmas
        at = mma * OPERAND_WORDS % operands.shape[0]
        decoder.decode(codes, scales, atom, s, operands, at, decoder.mma_type)


@T.macro
def issue_batch(
    tiling: HopperTiling,
    decoder: Decoder,
    batch: PrimExpr,
    operands: Buffer,
    x: PrimExpr,
    acc: Buffer,
) -> None:
    T.warpgroup_arrive()
    for mma in T.unroll(batch * tiling.batch, (batch + 1) * tiling.batch):
        wgmma(tiling, decoder, operands, mma * OPERAND_WORDS % operands.shape[0], x, mma, acc)
    T.warpgroup_commit_batch()


@T.macro
def promoting_mainloop(
    tiling: FP8Tiling, reader: Reader, work: WorkTile, coord: HopperCoord, acc: Buffer
) -> None:
    """FP8 WGMMA cuts each product to about 14 bits of the running sum, so that is kept small.

    There are no registers for a second accumulator. Instead the top 16 bits of two sums move into
    one register, and the remainders stay behind, so nothing is rounded. While one warpgroup does
    that, its neighbour has the tensor cores.
    """
    promoted = T.alloc_local((tiling.acc_size // 2,), T.uint32)
    for i in T.unroll(tiling.acc_size // 2):
        promoted[i] = 0
    columns, k_tiles = tiling.k_atoms * ATOM, work.k_end - work.k_begin
    is_odd = (work.row // ATOM + coord.row_group) % 2
    begin, end = once(0), once(_PROMOTION // columns + is_odd * (_STAGGER // columns))
    while begin < k_tiles:
        mainloop(tiling, reader, T.min(end, k_tiles) - begin, acc)
        if begin > 0:
            add_promoted(acc, promoted, 1)
        if end < k_tiles:
            for i in T.unroll(tiling.acc_size // 2):
                low, high = (T.reinterpret(acc[2 * i + j], T.uint32) for j in (0, 1))
                promoted[i] = pick_bytes(low, high, 0x7632)
            add_promoted(acc, promoted, -1)
        begin = end
        end += _PROMOTION // columns


@T.macro
def add_promoted(acc: Buffer, promoted: Buffer, sign: int) -> None:
    for i in T.unroll(promoted.shape[0]):
        low, high = widen(promoted[i], "bfloat16")
        acc[2 * i] += sign * low
        acc[2 * i + 1] += sign * high


def offset_panels(x: PrimExpr, rows: PrimExpr) -> PrimExpr:
    return x + T.cast(rows * (PANEL_BYTES // 16), T.uint64)


def describe_panels(x: Buffer, first_row: PrimExpr) -> PrimExpr:
    """WGMMA's descriptor of the panels in `x`, from one of their 128-byte rows on."""
    return T.call_extern("uint64", "nvfp4::describe_panels", T.access_ptr(x, "r"), first_row)


def wgmma(
    tiling: HopperTiling,
    decoder: Decoder,
    operands: Buffer,
    at: PrimExpr,
    x: PrimExpr,
    index: PrimExpr,
    acc: Buffer,
) -> PrimExpr:
    """The `index`th WGMMA along the panels `x`, with its weights at `operands[at]`."""
    kind, k = decoder.mma_type, decoder.mma_k
    byte = (index // PANEL_MMAS * tiling.block_m * PANEL_MMAS + index % PANEL_MMAS) * 32
    return T.ptx_wgmma_rs(
        "float32", f"m64n{tiling.block_m}k{k}", True, kind, kind, "fp32",
        operands.data, at,
        x, byte // 16,  # descriptors count in 16 bytes
        acc.data, 0,
        True, 1, 1,  # accumulate, and negate neither operand
    )  # fmt: skip
