"""W's atoms to FP8, as nvfp4_linear/fp8.py states. The unit is a 128 x 128 block.

The result is [down, across, 128, 128], each 64 columns in the order that an atom's threads hold:

    byte 16t + 4s + i    holds column    16s + (2t, 2t + 1, 2t + 8, 2t + 9)[i]
"""

from collections.abc import Sequence
from dataclasses import dataclass

import tilelang.language as T
from tvm.tirx import Buffer, PrimExpr

from nvfp4_linear.backends.cuda.compiler import call
from nvfp4_linear.backends.cuda.intrinsics import lanes_max
from nvfp4_linear.backends.cuda.scheduler import divide
from nvfp4_linear.backends.cuda.tiling import WARP, WARPGROUP
from nvfp4_linear.backends.hopper.decode import OPERAND_SCALE, decode_slice
from nvfp4_linear.backends.hopper.layout import ATOM, ATOM_BYTES, CODE_WORDS
from nvfp4_linear.backends.hopper.tiling import SLICES
from nvfp4_linear.format import E2M1_MAX
from nvfp4_linear.fp8 import FP8_BLOCK

_SIDE = FP8_BLOCK // ATOM  # atoms each way, in a block
_ATOMS = _SIDE**2
_QUARTERS = WARPGROUP // WARP  # of an atom: a warp takes one at a time


@dataclass(frozen=True)
class Weights:
    atoms: Buffer
    values: Buffer
    scales: Buffer


@T.macro
def convert_block(w: Weights, block: PrimExpr, warps: int) -> PrimExpr:
    """Called by one warp or by four. Blocks are numbered along their rows; gives this one's row."""
    down, across = divide(block, w.scales.shape[1])
    lane = T.get_thread_binding() % WARP
    is_first = T.get_thread_binding() // WARP % warps == 0
    if is_first and lane < _SIDE and down * _SIDE + lane < w.atoms.shape[0]:
        size = T.min(_SIDE, w.atoms.shape[1] - across * _SIDE) * ATOM_BYTES
        call("prefetch", T.access_ptr(w.atoms[down * _SIDE + lane, across * _SIDE, 0], "r"), size)
    lift = find_lift(w.atoms, down, across, lane)
    if is_first and lane == 0:
        w.scales[down, across] = E2M1_MAX / lift
    for turn in T.unroll(_QUARTERS // warps, unroll_factor=1):
        quarter = turn * warps + T.get_thread_binding() // WARP % warps
        convert_quarter(w, down, across, quarter * WARP + lane, lift)
    return down


@T.macro
def find_lift(atoms: Buffer, down: PrimExpr, across: PrimExpr, lane: PrimExpr) -> PrimExpr:
    """The block's power of two, from its largest scale."""
    words = T.alloc_local((_ATOMS * 2,), T.uint32)
    for i in T.unroll(_ATOMS):
        row, column, is_there = _find_atom(atoms, down, across, i)
        words[T.Ramp(2 * i, 1, 2)] = T.ldg64(atoms[row, column, CODE_WORDS + lane * 2], is_there)
    largest = T.alloc_var(T.int32, init=0)
    for i in T.unroll(_ATOMS * 2 * 4):
        largest = T.max(largest, T.reinterpret(words[i // 4], T.int32) >> i % 4 * 8 & 0xFF)
    # A held scale is 2^(byte / 8 - 22) times its mantissa, and 448 has the last mantissa but one.
    return T.reinterpret(127 + 30 - (lanes_max(largest, WARP) + 1 >> 3) << 23, T.float32)


@T.macro
def convert_quarter(
    w: Weights, down: PrimExpr, across: PrimExpr, thread: PrimExpr, lift: PrimExpr
) -> None:
    """What one `thread` of the 16-bit kernel has of the block's atoms, all loaded at once."""
    codes = T.alloc_local((_ATOMS, SLICES), T.uint32)
    scales = T.alloc_local((_ATOMS, 2), T.uint32)
    for b in T.unroll(_ATOMS):
        row, column, is_there = _find_atom(w.atoms, down, across, b)
        codes[b, T.Ramp(0, 1, SLICES)] = T.ldg128(w.atoms[row, column, thread * SLICES], is_there)
        word = CODE_WORDS + thread // 4 * 2
        scales[b, T.Ramp(0, 1, 2)] = T.ldg64(w.atoms[row, column, word], is_there)

    pairs, words = T.alloc_local((4,), T.uint32), T.alloc_local((2, SLICES), T.uint32)
    for b in T.unroll(_ATOMS):
        for s in T.unroll(SLICES):
            decode_slice(codes[b, s], scales[b, s // 2], s % 2, pairs, 0, "bfloat16")
            for r in T.unroll(2):
                quartet = (*_floats(pairs[r]), *_floats(pairs[r + 2]))
                words[r, s] = to_e4m3(quartet, lift * (OPERAND_SCALE / E2M1_MAX))
        for r in T.unroll(2):
            block_row = b // _SIDE * ATOM + thread // 4 * 2 + r
            byte = b % _SIDE * ATOM + thread % 4 * 16
            T.stg128(w.values[down, across, block_row, byte], words[r, T.Ramp(0, 1, SLICES)])


def _find_atom(
    atoms: Buffer, down: PrimExpr, across: PrimExpr, index: PrimExpr
) -> tuple[PrimExpr, PrimExpr, PrimExpr]:
    """The row and column of one of a block's atoms, and whether W reaches that far."""
    row, column = down * _SIDE + index // _SIDE, across * _SIDE + index % _SIDE
    return row, column, T.And(row < atoms.shape[0], column < atoms.shape[1])


def _floats(pair: PrimExpr) -> tuple[PrimExpr, PrimExpr]:
    """Two bfloat16s, the low one first."""
    return T.reinterpret(pair << 16, T.float32), T.reinterpret(pair >> 16 << 16, T.float32)


def to_e4m3(quartet: Sequence[PrimExpr], factor: PrimExpr) -> PrimExpr:
    return T.call_pure_extern("uint32", "nvfp4::to_e4m3", *(value * factor for value in quartet))
