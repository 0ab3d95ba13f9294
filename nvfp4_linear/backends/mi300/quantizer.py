"""The kernel that rounds activations to FP8, to the very bytes and scales of fp8.round_tokens.

A workgroup takes a token: it finds the largest magnitude, then rounds. The one difference is that
no zero has a sign.
"""

from math import nan

import tilelang.language as T
from tvm.tirx import Buffer, PrimExpr, PrimFunc

from nvfp4_linear.backends.mi300.intrinsics import FNUZ_WORTH, constant, round_to_fp8, widen
from nvfp4_linear.backends.mi300.tiling import QUANTIZER_THREADS, VECTOR_WORDS, WAVE
from nvfp4_linear.format import E4M3_MAX
from nvfp4_linear.fp8 import MIN_AMAX

_INFINITY = 0x7F800000


def program(dtype: str) -> PrimFunc:
    tokens, x_vectors, vectors = T.dynamic("tokens"), T.dynamic("x_vectors"), T.dynamic("vectors")

    @T.prim_func
    def nvfp4_round_tokens(
        X: T.Tensor((tokens, x_vectors, VECTOR_WORDS), T.uint32),
        Values: T.Tensor((tokens, vectors, 2), T.uint32),
        Scales: T.Tensor((tokens,), T.float32),
    ) -> None:
        with T.Kernel(tokens, threads=QUANTIZER_THREADS) as token:
            thread, rounds = T.get_thread_binding(), T.ceildiv(vectors, QUANTIZER_THREADS)
            amax_bits = find_amax(X, token, rounds, dtype)
            amax = T.max(T.reinterpret(amax_bits, T.float32), constant(MIN_AMAX))
            if thread == 0:
                is_finite = amax_bits < T.uint32(_INFINITY)
                Scales[token] = T.Select(is_finite, amax / E4M3_MAX, constant(nan))

            factor = T.alloc_var(T.float32, init=E4M3_MAX * FNUZ_WORTH / amax)
            rounded = T.alloc_local((2,), T.uint32)
            for i in T.serial(rounds):
                vector = i * QUANTIZER_THREADS + thread
                words = load_vector(X, token, vector)
                for half in T.unroll(2):
                    rounded[half] = _round_four(words[2 * half], words[2 * half + 1], factor, dtype)
                if vector < vectors:
                    for half in T.vectorized(2):
                        Values[token, vector, half] = rounded[half]

    return nvfp4_round_tokens


@T.macro
def load_vector(X: Buffer, token: PrimExpr, vector: PrimExpr) -> Buffer:
    """Beyond the row, zeros."""
    words = T.alloc_local((VECTOR_WORDS,), T.uint32)
    for word in T.unroll(VECTOR_WORDS):
        words[word] = 0
    if vector < X.shape[1]:
        for word in T.vectorized(VECTOR_WORDS):
            words[word] = X[token, vector, word]
    return words


@T.macro
def find_amax(X: Buffer, token: PrimExpr, rounds: PrimExpr, dtype: str) -> PrimExpr:
    """The float32 bits of the token's largest magnitude. As an integer, NaN is largest of all."""
    thread, amax = T.get_thread_binding(), T.alloc_var(T.uint32, init=0)
    for i in T.serial(rounds):
        words = load_vector(X, token, i * QUANTIZER_THREADS + thread)
        for word in T.unroll(VECTOR_WORDS):
            amax = T.max(amax, T.max(words[word] & 0x7FFF, words[word] >> 16 & 0x7FFF))
    for level in T.unroll(WAVE.bit_length() - 1):
        other = T.call_extern("uint32", "nvfp4::read_lane", amax, thread % WAVE ^ 1 << level)
        amax = T.max(amax, other)
    of_waves = T.alloc_shared((QUANTIZER_THREADS // WAVE,), T.uint32, scope="shared")
    if thread % WAVE == 0:
        of_waves[thread // WAVE] = amax
    T.sync_threads()
    for wave in T.unroll(QUANTIZER_THREADS // WAVE):
        amax = T.max(amax, of_waves[wave])
    return T.reinterpret(widen(amax, dtype), T.uint32)


def _round_four(first: PrimExpr, second: PrimExpr, factor: PrimExpr, dtype: str) -> PrimExpr:
    four = first, first >> 16, second, second >> 16
    return round_to_fp8([widen(bits, dtype) * factor for bits in four])
