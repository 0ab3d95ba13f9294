"""Fill a stage with cp.async. It holds X as [atom, token, chunk], then W as [strip, atom]."""

from dataclasses import dataclass
from functools import partial
from typing import Self

import tilelang.language as T
from tvm.tirx import Buffer, BufferLoad, PrimExpr

from nvfp4_linear.backends.cuda.compiler import call
from nvfp4_linear.backends.cuda.intrinsics import kept, once, shared_address, thread_anew
from nvfp4_linear.backends.cuda.pipeline import Pipeline
from nvfp4_linear.backends.cuda.scheduler import TileScheduler, WorkTile
from nvfp4_linear.backends.mma.layout import ATOM, ATOM_BYTES, STRIP
from nvfp4_linear.backends.mma.mainloop import LoadStage
from nvfp4_linear.backends.mma.tiling import WarpTiling

CHUNK = 16  # the bytes that one copy or load moves
LINE = 128  # the bytes of a cache line


def x_offset(tiling: WarpTiling, atom: PrimExpr, token: PrimExpr, chunk: PrimExpr) -> PrimExpr:
    """In 16 bits, odd tokens move their chunks, so that two quads read different banks.

    Bit 0 does that for `mma`'s own order of chunks, and bit 2 for that of sm120/a16.py.
    """
    if tiling.x_bytes == 2:
        chunk = chunk ^ (token % 2 * 0b101)
    return (atom * tiling.block_m + token) * ATOM * tiling.x_bytes + chunk * CHUNK


def w_offset(tiling: WarpTiling, strip: PrimExpr, atom: PrimExpr) -> PrimExpr:
    first = x_offset(tiling, tiling.stage_atoms, 0, 0)
    return first + (strip * tiling.stage_atoms + atom) * ATOM_BYTES


@dataclass(frozen=True)
class ThreadLayout:
    """Which chunks of a K tile a thread copies. A row is a token or a strip.

    All lie in one atom of their rows, so their addresses are constant steps apart, and all run out
    at the same K tile.
    """

    tile_rows: int
    atom_bytes: int
    threads_per_row: int
    rows_per_pass: int
    # Of the thread's first chunk.
    row: PrimExpr
    atom: PrimExpr
    byte: PrimExpr

    @classmethod
    def of(cls, tiling: WarpTiling, thread: PrimExpr, tile_rows: int, atom_bytes: int) -> Self:
        """Neighbours take at least a cache line together, or else a whole atom."""
        threads = tiling.loaders // tiling.stage_atoms
        lanes = max(threads // tile_rows, min(atom_bytes, LINE) // CHUNK)
        row, atom = thread % threads // lanes, thread // threads % tiling.stage_atoms
        byte = thread % lanes * CHUNK
        return cls(tile_rows, atom_bytes, lanes, threads // lanes, row, atom, byte)


@dataclass(frozen=True)
class Copy:
    """A thread's share of X or W, for one work tile. All is counted from its first chunk."""

    layout: ThreadLayout
    target: PrimExpr  # in stage 0
    source: PrimExpr  # in K tile 0
    row_bytes: PrimExpr
    rows_left: PrimExpr
    k_end: PrimExpr


@T.macro
def start_copy(
    tiling: WarpTiling,
    work: WorkTile,
    layout: ThreadLayout,
    target: PrimExpr,
    source: PrimExpr,
    rows: PrimExpr,
    row_bytes: PrimExpr,
) -> Copy:
    """Keeping these in registers halves the instructions of each `load_stage`."""
    pointer = T.alloc_var(T.int64)
    pointer = kept(source)
    bytes_left = row_bytes - layout.atom * layout.atom_bytes - layout.byte
    k_end = T.min(T.ceildiv(bytes_left, tiling.stage_atoms * layout.atom_bytes), work.k_end)
    rows_left = once(kept(rows - layout.row))
    end = once(kept(T.Select(layout.row < rows, k_end, 0)))
    address = once(kept(target))
    return Copy(layout, address, pointer, row_bytes, rows_left, end)


def _address(element: BufferLoad) -> PrimExpr:
    """Not a macro, which would load an element that it is passed. This one may not exist."""
    return T.call_extern("int64", "reinterpret_cast<int64_t>", T.access_ptr(element, "r"))


@T.macro
def start_loader(
    tiling: WarpTiling,
    pipeline: Pipeline,
    memory: Buffer,
    scheduler: TileScheduler,
    X: Buffer,
    W: Buffer,
    work: WorkTile,
) -> LoadStage:
    layout_of = partial(ThreadLayout.of, tiling, thread_anew())
    start = partial(start_copy, tiling, work)
    x, size = layout_of(tiling.block_m, ATOM * tiling.x_bytes), tiling.x_bytes
    x_target = shared_address(memory[x_offset(tiling, x.atom, x.row, x.byte // CHUNK)])
    x_source = _address(X[work.token + x.row, x.atom * ATOM + x.byte // size])
    tokens = start(x, x_target, x_source, scheduler.token_count(work), X.shape[1] * size)

    w, strip = layout_of(tiling.block_n // STRIP, ATOM_BYTES), scheduler.first_strip(work, STRIP)
    w_target = shared_address(memory[w_offset(tiling, w.row, w.atom) + w.byte])
    w_source = _address(W[strip + w.row, w.atom, w.byte // 4])
    weights = start(w, w_target, w_source, W.shape[0] - strip, W.shape[1] * ATOM_BYTES)
    return partial(load_stage, tiling, pipeline, tokens, weights)


@T.macro
def load_stage(
    tiling: WarpTiling, pipeline: Pipeline, x: Copy, w: Copy, stage: PrimExpr, k_tile: PrimExpr
) -> None:
    """What lies beyond W, the tile's tokens or the work's K tiles arrives as zeros."""
    copy_rows(tiling, w, stage, k_tile, tiling.stage_atoms * ATOM_BYTES)
    copy_rows(tiling, x, stage, k_tile, ATOM * tiling.x_bytes)
    if tiling.has_producers:
        call("arrive_after_copies", pipeline.full(stage))
    else:
        call("commit_copies")


@T.macro
def copy_rows(
    tiling: WarpTiling, copy: Copy, stage: PrimExpr, k_tile: PrimExpr, row_step: int
) -> None:
    """In the stage, rows lie `row_step` apart."""
    layout, first = copy.layout, copy.target + stage * tiling.stage_bytes(tiling.block_m)
    k_offset = T.int64(k_tile) * (tiling.stage_atoms * layout.atom_bytes)
    run = layout.threads_per_row * CHUNK
    for row in T.unroll(0, layout.tile_rows, layout.rows_per_pass):
        is_there = T.And(k_tile < copy.k_end, T.Or(row == 0, row < copy.rows_left))
        target, offset = first + row * row_step, T.int64(row) * copy.row_bytes + k_offset
        for byte in T.unroll(0, layout.atom_bytes, run):
            if layout.byte < T.min(run, layout.atom_bytes - byte):
                call("copy_chunk", target + byte, copy.source, offset, byte, is_there)
