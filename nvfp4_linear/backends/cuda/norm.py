"""What the kernels that add a residual or apply RMSNorm have in common."""

from typing import NamedTuple

import tilelang.language as T
from tvm.tirx import Buffer, PrimExpr


class Norm(NamedTuple):
    Residual: Buffer
    Weight: Buffer
    NewResidual: Buffer
    eps: PrimExpr


def inverse_rms(squares: PrimExpr, columns: PrimExpr, eps: PrimExpr) -> PrimExpr:
    mean = T.call_pure_extern("float32", "__fdividef", squares, T.cast(columns, T.float32))
    return T.rsqrt(mean + eps)
