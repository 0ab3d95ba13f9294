"""An atom's words as WGMMA operands, in registers. layout.py draws the bits.

In 16 bits, every operand is exactly code x block scale / 2^7:

                 the code's bits are worth     the scale's bits are worth
    bfloat16     code x 2^-126                 scale x 2^119
    float16      code x 2^-14                  scale x 2^7

In FP8 it is code / 6 x block scale, rounded to E4M3. A block's 16 codes have only eight magnitudes,
so those are converted once, into two registers, from which `prmt` picks four at a time.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tilelang.language as T
from tvm.tirx import Buffer, PrimExpr

from nvfp4_linear.backends.cuda.intrinsics import MMA_TYPES, both_halves, pick_bytes, scale_pair
from nvfp4_linear.backends.hopper.layout import ATOM
from nvfp4_linear.format import E2M1_MAGNITUDES, E2M1_MAX

OPERAND_WORDS = 4  # a thread's share of one WGMMA's weights


class Decoder(NamedTuple):
    """All that differs between the precisions' main loops."""

    mma_type: str
    mma_k: int
    gain: float  # what the accumulator is still to be multiplied by
    scale_bytes: int  # that a thread reads of each atom ...
    scale_sharers: int  # ... as do this many of its neighbours
    decode: Callable[..., None]  # (codes, scales, atom, WGMMA of the atom, operands, at, mma_type)

    @property
    def atom_mmas(self) -> int:
        return ATOM // self.mma_k


def decoder_for(x_dtype: str) -> Decoder:
    if x_dtype == "uint8":
        return Decoder("e4m3", 32, E2M1_MAX, 2, 1, _decode_to_fp8)
    return Decoder(MMA_TYPES[x_dtype], 16, 2.0**7, 8, 4, _decode_to_16_bits)


@T.macro
def _decode_to_16_bits(
    codes: Buffer,
    scales: Buffer,
    atom: PrimExpr,
    s: PrimExpr,
    operands: Buffer,
    at: PrimExpr,
    mma_type: str,
) -> None:
    word, row_scales = codes[atom, s], _row_scales(scales[atom, s // 2], s % 2, mma_type)
    operands[at] = scale_pair(_code_pair(word, 0, mma_type), row_scales, 0, mma_type)
    operands[at + 1] = scale_pair(_code_pair(word, 1, mma_type), row_scales, 1, mma_type)
    operands[at + 2] = scale_pair(_code_pair(word, 2, mma_type), row_scales, 0, mma_type)
    operands[at + 3] = scale_pair(_code_pair(word, 3, mma_type), row_scales, 1, mma_type)


def _code_pair(word: PrimExpr, pair: int, mma_type: str) -> PrimExpr:
    """Two of a word's codes, each under the sign and the lowest exponent bits of a 16-bit float."""
    if pair == 3:  # shifts of 2, 7 and 12 that never collide, so one multiply makes them all
        word = (word & both_halves(0x001B)) * 0x1084
    elif pair:
        word = word >> 3 * pair | word << 32 - 3 * pair
    bits = word & both_halves(0x81C0)
    return bits if mma_type == "bf16" else bits * 9 & both_halves(0x8E00)


def _row_scales(word: PrimExpr, odd: PrimExpr, mma_type: str) -> PrimExpr:
    """The scales of a thread's two rows in one block, as 16-bit floats."""
    if mma_type == "fp16":
        return T.Select(odd == 1, word >> 1, word << 7) & both_halves(0x7F80)
    shifted = T.Select(odd == 1, word >> 4, word << 4)
    return T.call_pure_extern("uint32", "nvfp4::bfloat16_scales", shifted)


@T.macro
def _decode_to_fp8(
    codes: Buffer,
    scales: Buffer,
    atom: PrimExpr,
    s: PrimExpr,
    operands: Buffer,
    at: PrimExpr,
    mma_type: str,
) -> None:
    row_scales = T.call_pure_extern("uint32", "nvfp4::e4m3_to_halves", scales[atom, 0])
    for r in T.unroll(2):
        small, large = _table_word(row_scales, r, 0), _table_word(row_scales, r, 1)
        word, signs = codes[atom, 2 * s + r], T.uint32(0x80808080)
        first = word & 0x77777777
        second = pick_bytes(first, 0, 0x4432)  # a shift would make the compiler mask it again
        operands[at + r] = pick_bytes(small, large, first) | word & signs
        operands[at + r + 2] = pick_bytes(small, large, second) | word << 4 & signs


def _table_word(row_scales: PrimExpr, row: PrimExpr, index: int) -> PrimExpr:
    """Four magnitudes / 6 x scale. Rounding to float16 on the way changes none of the bytes."""
    pairs = (np.array(E2M1_MAGNITUDES) / E2M1_MAX).astype(np.float16).view(np.uint32).tolist()
    low, high = (scale_pair(T.uint32(p), row_scales, row, "fp16") for p in pairs[2 * index :][:2])
    return T.call_pure_extern("uint32", "nvfp4::halves_to_e4m3", low, high)
