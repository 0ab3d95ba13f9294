"""Copy each token to the rows of its routes."""

import tilelang.language as T
from tvm.tirx import PrimFunc

from nvfp4_linear.backends.cuda.experts.grid import BATCH, load_rows, start_vector, vector_grid


def program(dtype: str, arch: str) -> PrimFunc:
    tokens, columns, top, sorted_rows = T.dynamic("tokens, columns, top, sorted_rows")

    @T.prim_func
    def nvfp4_scatter(
        X: T.Tensor((tokens, columns), dtype),
        Rows: T.Tensor((tokens, top), T.int32),
        Sorted: T.Tensor((sorted_rows, columns), dtype),
    ) -> None:
        with vector_grid(tokens, columns) as (token, run):
            column = start_vector(arch, run)
            bits = T.ldg128(X[token, column], column < columns)
            for batch in T.serial(T.ceildiv(top, BATCH)):
                rows = load_rows(Rows, token, batch)
                for i in T.unroll(BATCH):
                    T.stg128(Sorted[rows[i], column], bits, rows[i] >= 0 and column < columns)

    return nvfp4_scatter
