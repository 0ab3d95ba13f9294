"""Rows of 16-bit floats in global memory, 16 bytes at a time."""

import tilelang.language as T
from tvm.tirx import Buffer, PrimExpr

from nvfp4_linear.backends.cuda.tiling import ROW_ALIGNMENT

VECTOR = ROW_ALIGNMENT  # columns


@T.macro
def load_vector(X: Buffer, row: PrimExpr, column: PrimExpr) -> Buffer:
    """As float32; zeros outside X."""
    bits, values = T.alloc_local((4,), T.uint32), T.alloc_local((VECTOR,), T.float32)
    is_there = row >= 0 and row < X.shape[0] and column < X.shape[1]
    bits[T.Ramp(0, 1, 4)] = T.ldg128(X[row, column], is_there)
    for i in T.unroll(VECTOR):
        values[i] = T.cast(T.view(bits, (VECTOR,), X.dtype)[i], T.float32)
    return values


@T.macro
def store_vector(values: Buffer, Y: Buffer, row: PrimExpr, column: PrimExpr) -> None:
    """Rounded to Y's type, unless it lies beyond Y."""
    rounded = T.alloc_local((VECTOR,), Y.dtype)
    for i in T.unroll(VECTOR):
        rounded[i] = values[i]
    if row < Y.shape[0] and column < Y.shape[1]:
        T.stg128(Y[row, column], T.view(rounded, (4,), T.uint32)[T.Ramp(0, 1, 4)])
