"""An atom's words as operands of 16-bit MMAs, in registers. layout.py draws the words.

Every operand is exactly code x block scale / 2^7, in bfloat16 and in float16:

                 the code's bits are worth     the scale's bits are worth     and are raised to
    bfloat16     code x 2^-126                 scale x 2^-120                 scale x 2^119
    float16      code x 2^-14                  scale x 2^-8                   scale x 2^7
"""

from typing import NamedTuple

import tilelang.language as T
from tvm.tirx import Buffer, PrimExpr

from nvfp4_linear.backends.cuda.intrinsics import MMA_TYPES, both_halves, pick_bytes, scale_pair

OPERAND_SCALE = 2.0**7  # what the accumulator is still to be multiplied by


class _Format(NamedTuple):
    mantissa_bits: int
    scale_factors: tuple[int, ...]  # as the bits of such floats


_FORMATS = {
    "bfloat16": _Format(7, (127 + 120 << 7, 127 + 119 << 7)),
    "float16": _Format(10, (15 + 15 << 10,)),
}


def row_scales(first: PrimExpr, second: PrimExpr, block: PrimExpr, dtype: str) -> PrimExpr:
    """The scales of `block` in two rows, from their scale words."""
    form = _FORMATS[str(dtype)]
    selector = block * 0x1111 + 0xC480  # each byte under zeros, since no scale is negative
    scales = pick_bytes(first, second, selector)
    scales <<= form.mantissa_bits - 3
    for factor in form.scale_factors:
        scales = scale_pair(scales, T.uint32(factor), False, MMA_TYPES[str(dtype)])
    return scales


def _operand(word: PrimExpr, pair: int, scales: PrimExpr, r: PrimExpr, dtype: str) -> PrimExpr:
    """Put two codes under the sign and the lowest exponent bits of two floats, and scale them."""
    lowest_bit = _FORMATS[str(dtype)].mantissa_bits - 1
    shift = lowest_bit - 4 * pair
    magnitudes = (word << shift if shift > 0 else word >> -shift) & both_halves(7 << lowest_bit)
    signs = word << 12 - 4 * pair & both_halves(0x8000)
    return scale_pair(signs | magnitudes, scales, r, MMA_TYPES[str(dtype)])


@T.macro
def decode_word(
    codes: PrimExpr, scales: PrimExpr, r: PrimExpr, operands: Buffer, at: PrimExpr, dtype: str
) -> None:
    """Fill row `r`'s half of `operands[at : at + 8]`, which two MMAs take."""
    word = T.reinterpret(codes, T.uint32)
    operands[at + r] = _operand(word, 0, scales, r, dtype)
    operands[at + r + 2] = _operand(word, 1, scales, r, dtype)
    operands[at + r + 4] = _operand(word, 2, scales, r, dtype)
    operands[at + r + 6] = _operand(word, 3, scales, r, dtype)
