"""Activations to NVFP4 atoms. A thread block takes a token: it finds its amax, then rounds.

Each step gives what the float32 operation in quantize/tokens.py does, so the codes are the same.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import tilelang.language as T
import torch
from tvm.tirx import Buffer, PrimExpr, PrimFunc

from nvfp4_linear.backends.cuda.compiler import (
    E4M3_HEADER,
    admit_next_kernel,
    await_inputs,
    prelude,
)
from nvfp4_linear.backends.cuda.intrinsics import VECTOR, block_max, once, widen
from nvfp4_linear.backends.mma.layout import ATOM, ATOM_WORDS, STRIP
from nvfp4_linear.backends.sm120.kernel import instructions
from nvfp4_linear.backends.sm120.layout import nibble_of, scale_word, token_word
from nvfp4_linear.format import BLOCK, E2M1_MAX
from nvfp4_linear.quantize.tokens import TOP_SCALE

THREADS = 256
ATOM_BLOCKS = ATOM // BLOCK
_INFINITY, _NAN = 0x7F800000, 0x7FC00000
_MAGNITUDE_BITS = 0x77777777
Nibble = Callable[[PrimExpr], PrimExpr]  # where in a word each of eight columns lies


def program(method: str, dtype: str, arch: str) -> PrimFunc:
    """`method` is "rtn", or "four_or_six" for the better of two scales."""
    tokens, columns, strips, across = T.dynamic("tokens, columns, strips, across")

    @T.prim_func
    def nvfp4_quantize(
        X: T.Tensor((tokens, columns), dtype),
        Atoms: T.Tensor((strips, across, ATOM_WORDS), T.int32),
        TokenScale: T.Tensor((tokens,), T.float32),
    ) -> None:
        with T.Kernel(tokens, threads=THREADS, prelude=headers(arch)) as token:
            store = partial(store_block, Atoms, token)
            quantize_token(arch, method, X, token, across, TokenScale, nibble_of, store)

    return nvfp4_quantize


def headers(arch: str) -> str:
    return prelude(E4M3_HEADER, Path(__file__).with_name("divide.cuh"), instructions(arch))


@T.macro
def quantize_token(
    arch: str,
    method: str,
    X: Buffer,
    token: PrimExpr,
    atoms: PrimExpr,  # runs of 64 columns to write; beyond X they are zeros
    TokenScale: Buffer,
    nibble: Nibble,
    store: Callable[[PrimExpr, Buffer, PrimExpr], None],  # (block, two words, its atom's scales)
) -> None:
    """A thread rounds one block of 16 columns at a time."""
    thread, rounds = T.get_thread_binding(), T.ceildiv(atoms * ATOM_BLOCKS, THREADS)
    await_inputs(arch)
    admit_next_kernel(arch)
    scale = T.alloc_var(T.float32, init=find_token_scale(X, token, rounds, TOP_SCALE[method]))
    if thread == 0:
        TokenScale[token] = scale
    inverse = invert(scale, 1.0 / scale)
    kept_bits = T.alloc_var(T.uint32, init=T.Select(T.isnan(scale), T.uint32(0), ~T.uint32(0)))
    for i in T.unroll(rounds, unroll_factor=1):
        block = i * THREADS + thread
        codes, byte = round_block(method, load_block(X, token, block), inverse, kept_bits, nibble)
        scales = once(byte << thread % ATOM_BLOCKS * 8)
        scales |= T.shfl_xor(scales, 1)
        scales |= T.shfl_xor(scales, 2)
        if block < atoms * ATOM_BLOCKS:
            store(block, codes, scales)


@T.macro
def load_block(X: Buffer, token: PrimExpr, block: PrimExpr) -> Buffer:
    """As float32; zeros outside X."""
    pairs, values = T.alloc_local((4,), T.uint32), T.alloc_local((BLOCK,), T.float32)
    for half in T.unroll(2):
        column = block * BLOCK + half * VECTOR
        is_there = token < X.shape[0] and column < X.shape[1]
        pairs[T.Ramp(0, 1, 4)] = T.ldg128(X[token, column], is_there)
        for i in T.unroll(4):
            at = half * VECTOR + 2 * i
            values[at], values[at + 1] = widen(pairs[i], X.dtype)
    return values


@T.macro
def find_token_scale(X: Buffer, token: PrimExpr, rounds: PrimExpr, top: float) -> PrimExpr:
    """Sizes are compared as integers, among which NaN is the largest."""
    bits = once(0)
    for i in T.serial(rounds):
        values = load_block(X, token, i * THREADS + T.get_thread_binding())
        for j in T.unroll(BLOCK):
            bits = T.max(bits, T.reinterpret(values[j], T.int32) & 0x7FFFFFFF)
    largest = block_max(bits, THREADS)
    scale = T.max(_float(largest) / (E2M1_MAX * top), torch.finfo(torch.float32).tiny)
    return T.Select(largest >= _INFINITY, _float(T.int32(_NAN)), T.Select(largest > 0, scale, 1.0))


@T.macro
def round_block(
    method: str, values: Buffer, token_inverse: Buffer, kept_bits: PrimExpr, nibble: Nibble
) -> tuple[Buffer, PrimExpr]:
    """Two words of codes, and their scale byte. No zero has a sign, nor a block of them a scale."""
    largest = T.alloc_var(T.float32, init=0)
    for i in T.unroll(BLOCK):
        values[i] = _divide(values[i], token_inverse)
        largest = T.max(largest, T.abs(values[i]))
    byte = once(_scale_byte(_divide(largest, invert(E2M1_MAX, 1 / E2M1_MAX))))
    codes = round_under(values, byte, nibble)
    if method == "four_or_six":
        other_byte = once(_scale_byte(largest * 0.25))
        other = round_under(values, other_byte, nibble)
        error = squared_error(values, codes, byte, nibble)
        if squared_error(values, other, other_byte, nibble) < error:
            byte = other_byte
            codes[0], codes[1] = other[0], other[1]

    for half in T.unroll(2):
        codes[half] &= kept_bits
        is_not_zero = (codes[half] & _MAGNITUDE_BITS) + _MAGNITUDE_BITS  # in each sign's place
        codes[half] &= is_not_zero | _MAGNITUDE_BITS
    return codes, T.Select(codes[0] | codes[1] != 0, byte, 0)


@T.macro
def round_under(values: Buffer, byte: PrimExpr, nibble: Nibble) -> Buffer:
    quotients, codes = T.alloc_local((BLOCK,), T.float32), T.alloc_local((2,), T.uint32)
    step = _step(byte)
    inverse = invert(step, T.call_pure_extern("float32", "__fdividef", 1.0, step))
    for i in T.unroll(BLOCK):
        quotients[i] = _divide(values[i], inverse)
    for half in T.unroll(2):
        codes[half] = _to_e2m1(quotients, half * VECTOR, nibble)
    return codes


@T.macro
def squared_error(values: Buffer, codes: Buffer, byte: PrimExpr, nibble: Nibble) -> PrimExpr:
    step, total = _step(byte), T.alloc_var(T.float32, init=0)
    for i in T.unroll(BLOCK):
        code = T.call_pure_extern(
            "float32", "nvfp4::from_e2m1", codes[i // VECTOR], nibble(i % VECTOR)
        )
        error = code * step - values[i]
        total = T.call_pure_extern("float32", "fmaf", error, error, total)
    return total


def _scale_byte(scale: PrimExpr) -> PrimExpr:
    return T.max(T.call_pure_extern("int32", "nvfp4::to_e4m3", scale, 0.0, 0.0, 0.0), 1)


def _step(byte: PrimExpr) -> PrimExpr:
    return T.cast(T.reinterpret(T.cast(byte << 7, T.int16), T.float16), T.float32) * 2**8


@T.macro
def invert(divisor: PrimExpr, estimate: PrimExpr) -> Buffer:
    """1 / `divisor` as the two floats of divide.cuh."""
    inverse = T.alloc_local((2,), T.float32)
    inverse[0] = estimate
    inverse[1] = T.call_pure_extern("float32", "nvfp4::rest_of_inverse", divisor, inverse[0])
    return inverse


def _divide(value: PrimExpr, inverse: Buffer) -> PrimExpr:
    return T.call_pure_extern("float32", "nvfp4::divide", value, inverse[0], inverse[1])


def _to_e2m1(values: Buffer, first: PrimExpr, nibble: Nibble) -> PrimExpr:
    order = sorted(range(VECTOR), key=nibble)
    return T.call_pure_extern("uint32", "nvfp4::to_e2m1", *(values[first + i] for i in order))


def _float(bits: PrimExpr) -> PrimExpr:
    return T.reinterpret(bits, T.float32)


@T.macro
def store_block(
    Atoms: Buffer, token: PrimExpr, block: PrimExpr, codes: Buffer, scales: PrimExpr
) -> None:
    strip, r, g = token // STRIP, token // 8 % 2, token % 8
    atom, half, t = block // ATOM_BLOCKS, block // 2 % 2, block % 2 * 2
    for i in T.unroll(2):
        Atoms[strip, atom, token_word(4 * g + t + i, r, half)] = T.reinterpret(codes[i], T.int32)
    if block % ATOM_BLOCKS == 0:
        Atoms[strip, atom, scale_word(4 * g, r)] = scales
