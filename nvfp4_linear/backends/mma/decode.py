"""An atom's words as MMA operands, in registers. layout.py draws the words.

An atom is multiplied in steps. In each, a lane reads a chunk of 16 bytes of every token, which
lasts for two MMAs. The operands are those of hopper/decode.py, so in 16 bits each is exactly
code x block scale / 2^7.
"""

from collections.abc import Callable
from typing import NamedTuple

import tilelang.language as T
from tvm.tirx import Buffer, PrimExpr

from nvfp4_linear.backends.cuda.decode import code_pair, decode_to_fp8
from nvfp4_linear.backends.cuda.intrinsics import pick_bytes, scale_pair
from nvfp4_linear.backends.cuda.layout import E5M3_GAIN
from nvfp4_linear.format import E2M1_MAX

STEP_WORDS = 8  # a lane's share of one strip's weights in a step


class Decoder(NamedTuple):
    """What the main loop needs to know of a layout."""

    gain: float  # what the accumulator is still to be multiplied by
    chunk: Callable[[int, PrimExpr], PrimExpr]  # of X, that lane t of a quad reads in a step
    decode: Callable[..., None]  # (codes, scales, strip, step, operands, mma_type)
    scale_bytes: int = 2  # that a lane reads of each atom ...
    scale_sharers: int = 1  # ... as do this many of its neighbours
    widen_scales: Callable[[PrimExpr, str], PrimExpr] = lambda word, _: word  # once for each atom
    frags_in_flight: int = 8  # of X, in the widest tile. ptxas would load all 16, and spill for it


@T.macro
def scale_codes(
    pair_of: Callable[[PrimExpr, int, str], PrimExpr],  # as `code_pair`, for the layout's bits
    codes: Buffer,
    row_scales: PrimExpr,
    s: PrimExpr,
    half: PrimExpr,
    operands: Buffer,
    mma_type: str,
) -> None:
    """A step's 16-bit operands, from a word of codes in each of the lane's two rows."""
    for r in T.unroll(2):
        word, at = codes[s, 2 * half + r], s * STEP_WORDS + r
        operands[at] = scale_pair(pair_of(word, 0, mma_type), row_scales, r, mma_type)
        operands[at + 2] = scale_pair(pair_of(word, 1, mma_type), row_scales, r, mma_type)
        operands[at + 4] = scale_pair(pair_of(word, 2, mma_type), row_scales, r, mma_type)
        operands[at + 6] = scale_pair(pair_of(word, 3, mma_type), row_scales, r, mma_type)


@T.macro
def _decode_to_16_bits(
    codes: Buffer, scales: Buffer, s: PrimExpr, half: PrimExpr, operands: Buffer, mma_type: str
) -> None:
    scale_codes(code_pair, codes, scales[s, 0], s, half, operands, mma_type)


def _widen_scales(scale_bytes: PrimExpr, mma_type: str) -> PrimExpr:
    """Two E5M3 bytes as a pair: an exponent starts at bit 10 of a float16, or 7 of a bfloat16."""
    apart = pick_bytes(scale_bytes, 0, 0x4140)  # one at the bottom of each half
    if mma_type == "fp16":
        return apart << 7
    return T.call_pure_extern("uint32", "nvfp4::bfloat16_scales<false>", apart << 4)


@T.macro
def _decode_to_fp8(
    codes: Buffer, scales: Buffer, s: PrimExpr, step: PrimExpr, operands: Buffer, mma_type: str
) -> None:
    for half in T.unroll(2):
        decode_to_fp8(codes, scales, s, half, operands, s * STEP_WORDS + 4 * half, mma_type)


TO_16_BITS = Decoder(
    E5M3_GAIN, lambda half, t: 2 * t + half, _decode_to_16_bits, widen_scales=_widen_scales
)
TO_FP8 = Decoder(E2M1_MAX, lambda _, t: t, _decode_to_fp8)
