"""Activations to NVFP4 atoms. A block takes a token: it finds the largest value, then rounds.

Every step is the float32 operation that quantize/tokens.py does, so the codes are the same.
"""

import tilelang.language as T
import torch
from tvm.tirx import Buffer, PrimExpr, PrimFunc

from nvfp4_linear.backends.cuda.compiler import (
    E4M3_HEADER,
    admit_next_kernel,
    await_inputs,
    prelude,
)
from nvfp4_linear.backends.cuda.intrinsics import VECTOR, block_max, lanes_max, load_vector
from nvfp4_linear.backends.mma.layout import (
    ATOM,
    ATOM_WORDS,
    STRIP,
    nibble_of,
    scale_word,
)
from nvfp4_linear.backends.sm120.layout import token_word
from nvfp4_linear.format import E2M1_MAX, E2M1_SIGN, E4M3_MAX

THREADS = 256
_INFINITY, _NAN = 0x7F800000, 0x7FC00000


def program(dtype: str, arch: str) -> PrimFunc:
    tokens, columns, strips, across = T.dynamic("tokens, columns, strips, across")

    @T.prim_func
    def nvfp4_quantize(
        X: T.Tensor((tokens, columns), dtype),
        Atoms: T.Tensor((strips, across, ATOM_WORDS), T.int32),
        TokenScale: T.Tensor((tokens,), T.float32),
    ) -> None:
        with T.Kernel(tokens, threads=THREADS, prelude=prelude(E4M3_HEADER)) as token:
            thread, rounds = T.get_thread_binding(), T.ceildiv(across * ATOM, THREADS * VECTOR)
            await_inputs(arch)
            admit_next_kernel(arch)
            scale = find_token_scale(X, token, rounds)
            if thread == 0:
                TokenScale[token] = scale
            for i in T.serial(rounds):
                word = i * THREADS + thread
                codes, scale_byte = round_word(load_vector(X, token, word * VECTOR), scale)
                store_word(Atoms, token, word, codes, scale_byte)

    return nvfp4_quantize


@T.macro
def find_token_scale(X: Buffer, token: PrimExpr, rounds: PrimExpr) -> PrimExpr:
    """Sizes are compared as integers, among which NaN is the largest."""
    bits = T.alloc_var(T.int32, init=0)
    for i in T.serial(rounds):
        values = load_vector(X, token, (i * THREADS + T.get_thread_binding()) * VECTOR)
        for j in T.unroll(VECTOR):
            bits = T.max(bits, _bits(values[j]) & 0x7FFFFFFF)
    largest = block_max(bits, THREADS)
    scale = T.max(_float(largest) / (E2M1_MAX * E4M3_MAX), torch.finfo(torch.float32).tiny)
    return T.Select(largest >= _INFINITY, _float(T.int32(_NAN)), T.Select(largest > 0, scale, 1.0))


@T.macro
def round_word(values: Buffer, token_scale: PrimExpr) -> tuple[PrimExpr, PrimExpr]:
    """A word of codes, and the scale byte that it shares with the neighbouring lane's."""
    scaled = T.alloc_local((VECTOR,), T.float32)
    own_largest = T.alloc_var(T.float32, init=0)
    for i in T.unroll(VECTOR):
        scaled[i] = T.Select(T.isnan(token_scale), 0.0, values[i] / token_scale)
        own_largest = T.max(own_largest, T.abs(scaled[i]))
    plain = lanes_max(own_largest, 2) / E2M1_MAX
    byte = T.max(T.call_pure_extern("int32", "nvfp4::to_e4m3", plain, 0.0, 0.0, 0.0), 1)
    step = T.cast(T.reinterpret(T.cast(byte << 7, T.int16), T.float16), T.float32) * 2**8
    codes = T.alloc_var(T.uint32, init=0)
    for i in T.unroll(VECTOR):
        code = encode_e2m1(scaled[i] / step)
        codes |= T.cast(code, T.uint32) << T.cast(4 * nibble_of(i), T.uint32)
    is_used = lanes_max(codes, 2) > 0  # a block of zeros is all zeros
    return codes, T.Select(is_used, byte, 0)


@T.macro
def encode_e2m1(value: PrimExpr) -> PrimExpr:
    """The codes step by halves up to 2, by ones up to 4, then by twos. Ties go to the even one."""
    size = T.abs(value)
    steps = T.min(T.min(T.nearbyint(size * 2), T.nearbyint(size) + 2), T.nearbyint(size / 2) + 4)
    code = T.cast(T.min(steps, 7.0), T.int32)
    return code + T.Select(value < 0 and code > 0, E2M1_SIGN, 0)


@T.macro
def store_word(
    Atoms: Buffer, token: PrimExpr, word: PrimExpr, codes: PrimExpr, scale_byte: PrimExpr
) -> None:
    """Eight lanes hold a token's words of one atom."""
    strip, r, g = token // STRIP, token // 8 % 2, token % 8
    atom, half, t = word // 8, word // 4 % 2, word % 4
    scales = T.alloc_var(T.int32, init=scale_byte << word % 8 // 2 * 8)
    scales |= T.shfl_xor(scales, 2)
    scales |= T.shfl_xor(scales, 4)
    if atom < Atoms.shape[1]:
        Atoms[strip, atom, token_word(4 * g + t, r, half)] = T.reinterpret(codes, T.int32)
        if word % 8 == 0:
            Atoms[strip, atom, scale_word(4 * g, r)] = scales


def _bits(value: PrimExpr) -> PrimExpr:
    return T.reinterpret(value, T.int32)


def _float(bits: PrimExpr) -> PrimExpr:
    return T.reinterpret(bits, T.float32)
