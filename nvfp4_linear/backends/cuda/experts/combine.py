"""Add up each token's rows, weighted, in float32 and in the order of its routes."""

import tilelang.language as T
from tvm.tirx import PrimFunc

from nvfp4_linear.backends.cuda.experts.grid import BATCH, load_rows, start_vector, vector_grid
from nvfp4_linear.backends.cuda.intrinsics import VECTOR, load_vector, store_vector


def program(dtype: str, arch: str) -> PrimFunc:
    tokens, columns, top, sorted_rows = T.dynamic("tokens, columns, top, sorted_rows")

    @T.prim_func
    def nvfp4_combine(
        Sorted: T.Tensor((sorted_rows, columns), dtype),
        Rows: T.Tensor((tokens, top), T.int32),
        Weights: T.Tensor((tokens, top), T.float32),
        Y: T.Tensor((tokens, columns), dtype),
        experts: T.int32,  # unless 0, routes lie in their own order, and Rows holds their experts
    ) -> None:
        with vector_grid(tokens, columns) as (token, run):
            column = start_vector(arch, run)
            total = T.alloc_local((VECTOR,), T.float32)
            for j in T.unroll(VECTOR):
                total[j] = 0
            for batch in T.serial(T.ceildiv(top, BATCH)):
                rows = load_rows(Rows, token, batch)
                if experts > 0:
                    for i in T.unroll(BATCH):
                        is_here = rows[i] >= 0 and rows[i] < experts
                        rows[i] = T.Select(is_here, token * top + batch * BATCH + i, -1)
                for i in T.unroll(BATCH):
                    values = load_vector(Sorted, rows[i], column)
                    weight = T.if_then_else(rows[i] >= 0, Weights[token, batch * BATCH + i], 0.0)
                    for j in T.unroll(VECTOR):
                        total[j] += weight * values[j]
            store_vector(total, Y, token, column)

    return nvfp4_combine
