"""Y = product x global scale x token's scale + bias, in one pass over what cuBLAS wrote."""

import tilelang.language as T
from tvm.tirx import PrimFunc

from nvfp4_linear.backends.cuda.compiler import admit_next_kernel, await_inputs, prelude
from nvfp4_linear.backends.cuda.intrinsics import VECTOR, load_vector, store_vector
from nvfp4_linear.backends.cuda.scheduler import row_terms

THREADS = 128


def program(dtype: str, arch: str) -> PrimFunc:
    tokens, padded_rows, rows = T.dynamic("tokens, padded_rows, rows")
    scales, biases = T.dynamic("scales, biases")

    @T.prim_func
    def nvfp4_scale(
        Product: T.Tensor((tokens, padded_rows), T.bfloat16),
        TokenScale: T.Tensor((tokens,), T.float32),
        Scale: T.Tensor((scales,), T.float32),
        Bias: T.Tensor((biases,), dtype),
        Y: T.Tensor((tokens, rows), dtype),
    ) -> None:
        runs = T.ceildiv(rows, THREADS * VECTOR)
        with T.Kernel(tokens, runs, threads=THREADS, prelude=prelude()) as (token, run):
            await_inputs(arch)
            admit_next_kernel(arch)
            row = (run * THREADS + T.get_thread_binding()) * VECTOR
            values = load_vector(Product, token, row)
            for i in T.unroll(VECTOR):
                scale, bias = row_terms(row + i, Scale, Bias)
                values[i] = values[i] * scale * TokenScale[token] + T.cast(bias, T.float32)
            store_vector(values, Y, token, row)

    return nvfp4_scale
