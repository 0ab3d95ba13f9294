"""An atom's words as WGMMA operands, in registers. layout.py draws the bits.

Every operand is exactly code x block scale / 2^7, in bfloat16 and in float16:

                 the code's bits are worth     the scale's bits are worth
    bfloat16     code x 2^-126                 scale x 2^119
    float16      code x 2^-14                  scale x 2^7
"""

import tilelang.language as T
from tvm.tirx import Buffer, PrimExpr

from nvfp4_linear.backends.cuda.intrinsics import both_halves, scale_pair

OPERAND_SCALE = 2.0**7  # what the sums are still to be multiplied by


def _code_pair(word: PrimExpr, pair: int, dtype: str) -> PrimExpr:
    """Two of a word's codes, each under the sign and the lowest exponent bits of a 16-bit float."""
    if pair == 3:  # shifts of 2, 7 and 12 that never collide, so one multiply makes them all
        word = (word & both_halves(0x001B)) * 0x1084
    elif pair:
        word = word >> 3 * pair | word << 32 - 3 * pair
    bits = word & both_halves(0x81C0)
    return bits if dtype == "bfloat16" else bits * 9 & both_halves(0x8E00)


def _row_scales(word: PrimExpr, odd: PrimExpr, dtype: str) -> PrimExpr:
    """The scales of a thread's two rows in one slice, as 16-bit floats."""
    if dtype == "float16":
        return T.Select(odd == 1, word >> 1, word << 7) & both_halves(0x7F80)
    shifted = T.Select(odd == 1, word >> 4, word << 4)
    return T.call_pure_extern("uint32", "nvfp4::bfloat16_scales", shifted)


def _operand(word: PrimExpr, scales: PrimExpr, pair: int, dtype: str) -> PrimExpr:
    return scale_pair(_code_pair(word, pair, dtype), scales, pair % 2, dtype)


@T.macro
def decode_slice(
    codes: PrimExpr, scales: PrimExpr, odd: PrimExpr, operands: Buffer, at: PrimExpr, dtype: str
) -> None:
    """Fill `operands[at : at + 4]`, one WGMMA's share of this thread, from a word of each kind."""
    word = T.reinterpret(codes, T.uint32)
    row_scales = _row_scales(T.reinterpret(scales, T.uint32), odd, dtype)
    operands[at] = _operand(word, row_scales, 0, dtype)
    operands[at + 1] = _operand(word, row_scales, 1, dtype)
    operands[at + 2] = _operand(word, row_scales, 2, dtype)
    operands[at + 3] = _operand(word, row_scales, 3, dtype)
