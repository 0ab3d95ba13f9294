"""An atom's words as WGMMA operands, in registers. layout.py draws the bits.

In 16 bits, every operand is exactly code x block scale / 2^7:

                 the code's bits are worth     the scale's bits are worth
    bfloat16     code x 2^-126                 scale x 2^119
    float16      code x 2^-14                  scale x 2^7

FP8 is decoded by cuda/decode.py.
"""

from collections.abc import Callable
from typing import NamedTuple

import tilelang.language as T
from tvm.tirx import Buffer, PrimExpr

from nvfp4_linear.backends.cuda.decode import code_pair, decode_to_fp8
from nvfp4_linear.backends.cuda.intrinsics import MMA_TYPES, both_halves, scale_pair
from nvfp4_linear.backends.cuda.layout import E5M3_GAIN
from nvfp4_linear.backends.hopper.layout import ATOM
from nvfp4_linear.format import E2M1_MAX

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
        return Decoder("e4m3", 32, E2M1_MAX, 2, 1, decode_to_fp8)
    return Decoder(MMA_TYPES[x_dtype], 16, E5M3_GAIN, 8, 4, _decode_to_16_bits)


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
    operands[at] = scale_pair(code_pair(word, 0, mma_type), row_scales, 0, mma_type)
    operands[at + 1] = scale_pair(code_pair(word, 1, mma_type), row_scales, 1, mma_type)
    operands[at + 2] = scale_pair(code_pair(word, 2, mma_type), row_scales, 0, mma_type)
    operands[at + 3] = scale_pair(code_pair(word, 3, mma_type), row_scales, 1, mma_type)


def _row_scales(word: PrimExpr, odd: PrimExpr, mma_type: str) -> PrimExpr:
    """The scales of a thread's two rows in one block, as 16-bit floats."""
    if mma_type == "fp16":
        return T.Select(odd == 1, word >> 1, word << 7) & both_halves(0x7F80)
    shifted = T.Select(odd == 1, word >> 4, word << 4)
    return T.call_pure_extern("uint32", "nvfp4::bfloat16_scales<true>", shifted)
