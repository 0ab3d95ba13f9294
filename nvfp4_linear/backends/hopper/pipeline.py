"""The main loop: one warp fills a ring of stages by TMA, and warpgroups decode and multiply."""

from dataclasses import dataclass

import tilelang.language as T
from tvm.tirx import Buffer, PrimExpr

from nvfp4_linear.backends.cuda import tma
from nvfp4_linear.backends.cuda.compiler import call
from nvfp4_linear.backends.cuda.intrinsics import MMA_TYPES
from nvfp4_linear.backends.cuda.pipeline import (
    Pipeline,
    PipelineState,
    advance,
    consumer_release,
    consumer_wait,
    expect_bytes,
    producer_acquire,
    start_state,
)
from nvfp4_linear.backends.cuda.scheduler import (
    TileScheduler,
    WorkTile,
    first_strip,
    get_work,
    reads_weights_once,
)
from nvfp4_linear.backends.cuda.tiling import WARP
from nvfp4_linear.backends.hopper.decode import decode_slice
from nvfp4_linear.backends.hopper.layout import ATOM, ATOM_BYTES, ATOM_WORDS, CODE_WORDS
from nvfp4_linear.backends.hopper.tiling import SLICE, SLICES, HopperCoord, HopperTiling

# Weights that a block asks L2 for while the kernel before still runs. Three times as many were
# about 2% slower on an H100, and none 4% slower.
PREFETCH_BYTES = 32 << 10
_OPERAND_WORDS = 4  # registers that hold one WGMMA's weights
_RUNS = 3  # a TMA box is at most 256 elements wide, so an atom is moved as three runs


@dataclass(frozen=True)
class Stages:
    pipeline: Pipeline
    x: Buffer  # a stage is one swizzled [tokens, 64] panel for each atom across
    atoms: Buffer


@T.macro
def alloc_stages(tiling: HopperTiling, pipeline: Pipeline, dtype: str) -> Stages:
    x = T.alloc_shared((tiling.stages * tiling.stage_atoms, tiling.block_m, ATOM), dtype)
    stage_shape = (tiling.row_groups, tiling.stage_atoms, ATOM_WORDS)
    atoms = T.alloc_shared((tiling.stages, *stage_shape), T.int32)
    return Stages(pipeline, x, atoms)


def panels(matrix: Buffer, scheduler: TileScheduler) -> PrimExpr:
    """TMA's map of X or Y."""
    return tma.tensor_map(matrix, (scheduler.tile_tokens, ATOM), swizzled=True)


@T.macro
def produce(
    tiling: HopperTiling,
    stages: Stages,
    scheduler: TileScheduler,
    X: Buffer,
    W: Buffer,
    lane: PrimExpr,
) -> None:
    state = start_state(is_producer=True)
    for index in T.serial(scheduler.work_count):
        work = get_work(tiling, scheduler, index)
        if index == 0:
            prefetch_weights(tiling, scheduler, work, W, lane)
            T.pdl_sync()
            T.pdl_trigger()  # the next kernel may now set up on SMs as they come free
        for k_tile in T.unroll(work.k_begin, work.k_end, unroll_factor=1):
            producer_acquire(stages.pipeline, state)
            if T.shuffle_elect(WARP):
                load_stage(tiling, stages, state.stage, scheduler, work, k_tile, X, W)
            advance(stages.pipeline, state)


@T.macro
def prefetch_weights(
    tiling: HopperTiling, scheduler: TileScheduler, work: WorkTile, W: Buffer, lane: PrimExpr
) -> None:
    """Only into L2, which stays right even if the kernel before is writing these weights."""
    first = work.k_begin * tiling.stage_atoms
    end = T.min(work.k_end * tiling.stage_atoms, W.shape[1])
    size = T.min(end - first, PREFETCH_BYTES // (tiling.row_groups * ATOM_BYTES)) * ATOM_BYTES
    row = first_strip(scheduler, work, ATOM) + lane
    if lane < tiling.row_groups and row < W.shape[0]:
        call("prefetch", T.access_ptr(W[row, first, 0], "r"), size)


@T.macro
def load_stage(
    tiling: HopperTiling,
    stages: Stages,
    stage: PrimExpr,
    scheduler: TileScheduler,
    work: WorkTile,
    k_tile: PrimExpr,
    X: Buffer,
    W: Buffer,
) -> None:
    """Atoms beyond W, and columns beyond X, arrive as zeros."""
    expect_bytes(stages.pipeline, stage, tiling.stage_bytes(scheduler.tile_tokens))
    corner = first_strip(scheduler, work, ATOM), k_tile * tiling.stage_atoms * _RUNS, 0
    route = (
        _atom_runs(tiling, W),
        corner,
        stages.atoms[stage, 0, 0, 0],
        stages.pipeline,
        stage,
    )
    if reads_weights_once(scheduler):
        tma.load(*route, evict_first=True)
    else:
        tma.load(*route)
    for i in T.unroll(tiling.stage_atoms):
        panel, column = stage * tiling.stage_atoms + i, k_tile * tiling.block_k + i * ATOM
        tma.load(
            panels(X, scheduler),
            (work.token, column),
            stages.x[panel, 0, 0],
            stages.pipeline,
            stage,
        )


def _atom_runs(tiling: HopperTiling, W: Buffer) -> PrimExpr:
    """TMA's map of W."""
    run = ATOM_WORDS // _RUNS
    box = tiling.row_groups, tiling.stage_atoms * _RUNS, run
    return tma.tensor_map(W, box, shape=(W.shape[0], W.shape[1] * _RUNS, run))


@T.macro
def mainloop(
    tiling: HopperTiling,
    stages: Stages,
    state: PipelineState,
    work: WorkTile,
    coord: HopperCoord,
    acc: Buffer,
) -> None:
    """Leave the piece's products in `sums`. One batch is decoded while the one before runs."""
    slices = tiling.k_atoms * SLICES
    codes = T.alloc_local((slices,), T.int32)
    scales = T.alloc_local((slices // 2,), T.int32)
    operands = T.alloc_local((2 * tiling.batch * _OPERAND_WORDS,), T.uint32)
    x = T.alloc_var(T.uint64)
    last_stage = T.alloc_var(T.int32, init=-1)
    for i in T.unroll(tiling.acc_size):
        acc[i] = 0

    for _ in T.serial(work.k_begin, work.k_end):
        first_panel = state.stage * tiling.stage_atoms + coord.k_group * tiling.k_atoms
        x = describe_panels(stages.x, first_panel * tiling.block_m)
        consumer_wait(stages.pipeline, state)
        read_atoms(tiling, stages, state.stage, coord, codes, scales)
        for batch in T.unroll(slices // tiling.batch):
            for i in T.unroll(tiling.batch):
                s = batch * tiling.batch + i
                at = s % (2 * tiling.batch) * _OPERAND_WORDS
                decode_slice(codes[s], scales[s // 2], s % 2, operands, at, stages.x.dtype)
            T.warpgroup_arrive()
            for i in T.unroll(tiling.batch):
                s = batch * tiling.batch + i
                at = s % (2 * tiling.batch) * _OPERAND_WORDS
                multiply_slice(tiling, s, operands, at, x, acc, stages.x.dtype)
            T.warpgroup_commit_batch()
            T.warpgroup_wait(1)
            if batch == 0 and last_stage >= 0:  # its last batch has now ended
                consumer_release(stages.pipeline, last_stage, coord.lane)
        last_stage = state.stage
        advance(stages.pipeline, state)

    T.warpgroup_wait(0)
    T.warpgroup_fence_operand(acc, num_regs=tiling.acc_size)
    consumer_release(stages.pipeline, last_stage, coord.lane)


@T.macro
def read_atoms(
    tiling: HopperTiling,
    stages: Stages,
    stage: PrimExpr,
    coord: HopperCoord,
    codes: Buffer,
    scales: Buffer,
) -> None:
    """This thread's words of its warpgroup's atoms."""
    for atom in T.unroll(tiling.k_atoms):
        row, column = coord.row_group, coord.k_group * tiling.k_atoms + atom
        for i in T.vectorized(SLICES):
            codes[atom * SLICES + i] = stages.atoms[stage, row, column, coord.thread * SLICES + i]
        for i in T.vectorized(2):
            scales[atom * 2 + i] = stages.atoms[stage, row, column, CODE_WORDS + coord.quad * 2 + i]


def describe_panels(x: Buffer, first_row: PrimExpr) -> PrimExpr:
    """WGMMA's descriptor of the panels in `x`, from one of their 128-byte rows on."""
    return T.call_extern("uint64", "nvfp4::describe_panels", T.access_ptr(x, "r"), first_row)


def multiply_slice(
    tiling: HopperTiling,
    index: PrimExpr,
    operands: Buffer,
    at: PrimExpr,
    x: PrimExpr,
    acc: Buffer,
    dtype: str,
) -> PrimExpr:
    """The WGMMA of the `index`th slice of the panels `x`, with its weights at `operands[at]`."""
    element = index // SLICES * tiling.block_m * ATOM + index % SLICES * SLICE
    kind = MMA_TYPES[str(dtype)]
    return T.ptx_wgmma_rs(
        "float32", f"m64n{tiling.block_m}k16", True, kind, kind, "fp32",
        operands.data, at,
        x, element // 8,  # descriptors count in 16 bytes
        acc.data, 0,
        1, 1, 1,  # add to the sums, and negate neither operand
    )  # fmt: skip
