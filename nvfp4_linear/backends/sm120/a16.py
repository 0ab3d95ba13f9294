"""The `mma` kernel for 16-bit activations, reading the atoms that the FP4 kernel does.

So one copy of the weights serves both, for a few more instructions than `mma`'s own layout takes.
"""

from functools import partial

import tilelang.language as T
from tvm.tirx import Buffer, PrimExpr

from nvfp4_linear.backends.cuda.intrinsics import both_halves, pick_bytes, scale_pair
from nvfp4_linear.backends.mma import kernel
from nvfp4_linear.backends.mma.decode import (
    TO_16_BITS,
    Decoder,
    scale_codes,
)

_MANTISSA_BITS = {"bf16": 7, "fp16": 10}
# As bits: 2^120 and then 2^119, since no bfloat16 is 2^239; and 2^15.
_SCALE_FACTORS = {"bf16": ((127 + 120) << 7, (127 + 119) << 7), "fp16": ((15 + 15) << 10,)}


@T.macro
def _decode(
    codes: Buffer, scales: Buffer, s: PrimExpr, half: PrimExpr, operands: Buffer, mma_type: str
) -> None:
    block = 2 * half + T.get_thread_binding() % 4 // 2
    # Each row's byte, and above it that byte's sign eight times, which is zero.
    selector = block * 0x1111 + 0xC480
    row_scales = _raise_scales(pick_bytes(scales[s, 0], scales[s, 1], selector), mma_type)
    scale_codes(_code_pair, codes, row_scales, s, half, operands, mma_type)


def _raise_scales(scale_bytes: PrimExpr, mma_type: str) -> PrimExpr:
    """An E4M3 byte in each half, times 2^119 as bfloat16s or times 2^7 as float16s."""
    scales = scale_bytes << (_MANTISSA_BITS[mma_type] - 3)
    for factor in _SCALE_FACTORS[mma_type]:
        scales = scale_pair(scales, T.uint32(factor), False, mma_type)
    return scales


def _code_pair(word: PrimExpr, pair: int, mma_type: str) -> PrimExpr:
    """Two nibbles, each under the sign and the lowest exponent bits of a 16-bit float."""
    lowest_bit = _MANTISSA_BITS[mma_type] - 1
    shift = lowest_bit - 4 * pair
    magnitudes = (word << shift if shift > 0 else word >> -shift) & both_halves(7 << lowest_bit)
    return (word << (12 - 4 * pair) & both_halves(0x8000)) | magnitudes


DECODER = Decoder(
    TO_16_BITS.gain,
    lambda half, t: 4 * half + t,
    _decode,
    scale_bytes=8,
    scale_sharers=4,
    frags_in_flight=6,
)
program = partial(kernel.program, decoder=DECODER)
