"""Words of codes as matrix operands, for WGMMA and `mma.sync` alike.

hopper/layout.py draws their bits. An FP8 operand is code / 6 x block scale, rounded to E4M3. A
block's 16 codes have only eight magnitudes, so those are converted once, into two registers, from
which `prmt` picks four at a time.
"""

import numpy as np
import tilelang.language as T
from tvm.tirx import Buffer, PrimExpr

from nvfp4_linear.backends.cuda.intrinsics import both_halves, pick_bytes, scale_pair
from nvfp4_linear.format import E2M1_MAGNITUDES, E2M1_MAX


def code_pair(word: PrimExpr, pair: int, mma_type: str) -> PrimExpr:
    """Two of a word's codes, each under the sign and the lowest exponent bits of a 16-bit float."""
    if pair == 3:  # shifts of 2, 7 and 12 that never collide, so one multiply makes them all
        word = (word & both_halves(0x001B)) * 0x1084
    elif pair:
        word = word >> 3 * pair | word << 32 - 3 * pair
    bits = word & both_halves(0x81C0)
    return bits if mma_type == "bf16" else bits * 9 & both_halves(0x8E00)


@T.macro
def decode_to_fp8(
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
        # `first >> 16`, but on the multiplier, since the rest keeps the integer unit busy.
        second = T.call_pure_extern("uint32", "__dp2a_lo", first, T.uint32(0x100), T.uint32(0))
        operands[at + r] = pick_bytes(small, large, first) | word & signs
        operands[at + r + 2] = pick_bytes(small, large, second) | word << 4 & signs


def _table_word(row_scales: PrimExpr, row: PrimExpr, index: int) -> PrimExpr:
    """Four magnitudes / 6 x scale. Rounding to float16 on the way changes none of the bytes."""
    pairs = (np.array(E2M1_MAGNITUDES) / E2M1_MAX).astype(np.float16).view(np.uint32).tolist()
    low, high = (scale_pair(T.uint32(p), row_scales, row, "fp16") for p in pairs[2 * index :][:2])
    return T.call_pure_extern("uint32", "nvfp4::halves_to_e4m3", low, high)
