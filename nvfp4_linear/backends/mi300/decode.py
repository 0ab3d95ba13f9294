"""A lane's words of an atom as MFMA operands, in registers. layout.py draws the bits.

The 16 codes of a block have only eight magnitudes. Those are worked out once, into a table of
eight bytes (two tables, for 16 bits), from which one instruction picks the bytes of four codes.

    a16    code x block scale, which is exact in bfloat16 and in float16
    fp8    the byte that nvfp4_linear.fp8 gives: code / 6 x block scale, rounded
"""

import tilelang.language as T
from tvm.tirx import Buffer, PrimExpr

from nvfp4_linear.backends.mi300.intrinsics import (
    FNUZ_WORTH,
    constant,
    exact_pair,
    pick_bytes,
    round_to_fp8,
    widen,
)
from nvfp4_linear.format import E2M1_MAGNITUDES, E2M1_MAX

# What the accumulator is still to be multiplied by.
GAINS = {"a16": 1.0, "fp8": E2M1_MAX / FNUZ_WORTH**2}

_SIGN_BITS = 0x80808080
_EVEN_BYTES, _ODD_BYTES = 0x06040200, 0x07050301
_FIRST_PAIR, _SECOND_PAIR = 0x05010400, 0x07030602  # of a word of low bytes and one of high bytes


def _magnitudes(scale: PrimExpr, unit: float) -> list[PrimExpr]:
    """What each of the eight codes is worth, times `unit`. `scale` is from `_block_scale`."""
    factors = (size * unit * 2**8 for size in E2M1_MAGNITUDES)
    return [scale * constant(factor) if factor else constant(0) for factor in factors]


def _block_scale(scales: PrimExpr, block: PrimExpr) -> PrimExpr:
    """Over 2^8, as format.decode_e4m3 finds it. The chip's own conversion is for the other FP8."""
    return widen((scales >> T.cast(8 * block, T.uint32) & 0xFF) << 7, "float16")


def _four_codes(word: PrimExpr, half: PrimExpr) -> tuple[PrimExpr, PrimExpr]:
    """For four of a word's columns: their indices in a table, and their signs as top bits."""
    shift = T.cast(4 * half, T.uint32)
    return word >> shift & T.uint32(0x07070707), word << 4 - shift


@T.macro
def decode_to_fp8(codes: Buffer, scales: Buffer, strip: PrimExpr, operands: Buffer) -> None:
    """Fill `operands[strip, :8]`. Signs are cleared, not set, since -0 would be NaN."""
    for block in T.unroll(2):
        scale = _block_scale(scales[strip], block)
        small = round_to_fp8(_magnitudes(scale, -FNUZ_WORTH / E2M1_MAX)[:4])
        large = round_to_fp8(_magnitudes(scale, -FNUZ_WORTH / E2M1_MAX)[4:])
        for four in T.unroll(4):
            selectors, signs = _four_codes(codes[strip, 2 * block + four // 2], four % 2)
            negatives = pick_bytes(small, large, selectors)
            operands[strip, 4 * block + four] = negatives & (signs | ~T.uint32(_SIGN_BITS))


def _byte_tables(scale: PrimExpr, which: int, dtype: str) -> tuple[PrimExpr, PrimExpr]:
    """The low or the high bytes of the eight magnitudes, as 16-bit floats."""
    sizes = _magnitudes(scale, 1)
    pairs = [exact_pair(sizes[at], sizes[at + 1], dtype) for at in range(0, 8, 2)]
    selectors = T.uint32(which)
    return pick_bytes(pairs[0], pairs[1], selectors), pick_bytes(pairs[2], pairs[3], selectors)


@T.macro
def decode_to_16_bits(
    codes: Buffer, scales: Buffer, strip: PrimExpr, operands: Buffer, dtype: str
) -> None:
    """Fill `operands[strip, :16]`."""
    for block in T.unroll(2):
        scale = _block_scale(scales[strip], block)
        small_lows, large_lows = _byte_tables(scale, _EVEN_BYTES, dtype)
        small_highs, large_highs = _byte_tables(scale, _ODD_BYTES, dtype)
        for four in T.unroll(4):
            selectors, signs = _four_codes(codes[strip, 2 * block + four // 2], four % 2)
            lows = pick_bytes(small_lows, large_lows, selectors)
            highs = pick_bytes(small_highs, large_highs, selectors) | signs & T.uint32(_SIGN_BITS)
            at = 8 * block + 2 * four
            operands[strip, at] = pick_bytes(lows, highs, T.uint32(_FIRST_PAIR))
            operands[strip, at + 1] = pick_bytes(lows, highs, T.uint32(_SECOND_PAIR))
