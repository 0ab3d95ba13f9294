"""What the MI300 kernels do to narrow floats, which they hold as the bits of 32-bit words."""

import struct
from collections.abc import Sequence

import tilelang.language as T
from tvm.tirx import PrimExpr

# gfx942's FP8 is e4m3fnuz. A byte is worth half of what it is in E4M3, and 0x80 is NaN, not -0.
FNUZ_WORTH = 0.5


def constant(value: float) -> PrimExpr:
    """The nearest float32. TileLang writes a HIP literal with seven digits, which is too few."""
    return T.reinterpret(T.uint32(*struct.unpack("I", struct.pack("f", value))), T.float32)


def pick_bytes(low: PrimExpr, high: PrimExpr, selectors: PrimExpr) -> PrimExpr:
    return T.call_pure_extern("uint32", "nvfp4::pick_bytes", low, high, selectors)


def fma(a: PrimExpr, b: PrimExpr, c: PrimExpr) -> PrimExpr:
    """The compiler fuses nothing itself, so that every token's sum is rounded alike."""
    return T.call_pure_extern("float32", "__builtin_fmaf", a, b, c)


def widen(bits: PrimExpr, dtype: str) -> PrimExpr:
    """The 16-bit float in the low half of a word, as float32."""
    if dtype == "bfloat16":
        return T.reinterpret(bits << 16, T.float32)
    return T.cast(T.reinterpret(T.cast(bits, T.uint16), T.float16), T.float32)


def exact_pair(low: PrimExpr, high: PrimExpr, dtype: str) -> PrimExpr:
    """A word of two 16-bit floats, from float32s that need no rounding."""
    if dtype == "bfloat16":
        return pick_bytes(_bits(low), _bits(high), T.uint32(0x07060302))
    return rounded_pair(low, high, dtype)


def rounded_pair(low: PrimExpr, high: PrimExpr, dtype: str) -> PrimExpr:
    """A word of the two nearest 16-bit floats."""
    return _narrow(low, dtype) | _narrow(high, dtype) << 16


def round_to_fp8(four: Sequence[PrimExpr]) -> PrimExpr:
    """A word of the four nearest FP8 bytes, from float32s between -224 and 224."""
    return T.call_pure_extern("uint32", "nvfp4::round_to_fp8", *four)


def _bits(value: PrimExpr) -> PrimExpr:
    return T.reinterpret(value, T.uint32)


def _narrow(value: PrimExpr, dtype: str) -> PrimExpr:
    if dtype == "float16":
        return T.cast(T.reinterpret(T.cast(value, T.float16), T.uint16), T.uint32)
    bits = _bits(value)  # gfx942 has no instruction for bfloat16
    is_nan = bits & T.uint32(0x7FFFFFFF) > T.uint32(0x7F800000)
    return T.Select(is_nan, T.uint32(0x7FC0), bits + (bits >> 16 & 1) + T.uint32(0x7FFF) >> 16)
