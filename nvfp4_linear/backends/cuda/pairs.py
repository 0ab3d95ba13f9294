"""Two 16-bit floats in one register."""

import tilelang.language as T
from tvm.tirx import PrimExpr

MMA_TYPES = {"bfloat16": "bf16", "float16": "fp16"}  # as TileLang's matrix intrinsics name them
_PAIR_TYPES = {"bfloat16": "__nv_bfloat162", "float16": "__half2"}


def both_halves(bits: int) -> PrimExpr:
    return T.uint32(bits << 16 | bits)


def scale_pair(pair: PrimExpr, scales: PrimExpr, high: PrimExpr, dtype: str) -> PrimExpr:
    """Both floats of `pair`, times the low or the high one of `scales`."""
    multiply = f"nvfp4::scale_pair<{_PAIR_TYPES[str(dtype)]}>"
    return T.call_pure_extern("uint32", multiply, pair, scales, high)
