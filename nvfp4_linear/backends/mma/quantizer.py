"""Activations to FP8, as nvfp4_linear/fp8.py states, in their own order of columns.

A thread block takes a token: it finds its largest value, then rounds. Rows are padded with zeros.
"""

import tilelang.language as T
from tvm.tirx import PrimFunc

from nvfp4_linear.backends.cuda.compiler import (
    E4M3_HEADER,
    admit_next_kernel,
    await_inputs,
    prelude,
)
from nvfp4_linear.backends.cuda.intrinsics import VECTOR, block_max, load_vector, once
from nvfp4_linear.format import E4M3_MAX
from nvfp4_linear.fp8 import MIN_AMAX

THREADS = 512


def program(dtype: str, arch: str) -> PrimFunc:
    tokens, columns, padded = T.dynamic("tokens, columns, padded")

    @T.prim_func
    def nvfp4_to_fp8(
        X: T.Tensor((tokens, columns), dtype),
        X8: T.Tensor((tokens, padded), T.uint8),
        TokenScale: T.Tensor((tokens,), T.float32),
    ) -> None:
        with T.Kernel(tokens, threads=THREADS, prelude=prelude(E4M3_HEADER)) as token:
            thread, rounds = T.get_thread_binding(), T.ceildiv(padded, THREADS * VECTOR)
            await_inputs(arch)
            admit_next_kernel(arch)
            bits = once(T.reinterpret(T.float32(MIN_AMAX), T.int32))  # as such, NaN is the largest
            for i in T.serial(rounds):
                values = load_vector(X, token, (i * THREADS + thread) * VECTOR)
                for j in T.unroll(VECTOR):
                    bits = T.max(bits, T.reinterpret(values[j], T.int32) & 0x7FFFFFFF)
            amax = T.alloc_var(T.float32, init=T.reinterpret(block_max(bits, THREADS), T.float32))
            if thread == 0:
                TokenScale[token] = amax / E4M3_MAX

            factor, words = (
                T.alloc_var(T.float32, init=E4M3_MAX / amax),
                T.alloc_local((2,), T.uint32),
            )
            for i in T.serial(rounds):
                column = (i * THREADS + thread) * VECTOR
                values = load_vector(X, token, column)
                for half in T.unroll(2):
                    scaled = (values[4 * half + byte] * factor for byte in (0, 1, 2, 3))
                    words[half] = T.call_pure_extern("uint32", "nvfp4::to_e4m3", *scaled)
                T.stg64(X8[token, column], words[T.Ramp(0, 1, 2)], column < padded)

    return nvfp4_to_fp8
