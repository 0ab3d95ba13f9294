"""The kernel that rounds activations to FP8, to the very bytes and scales of fp8.round_tokens.

Sixteen neighbouring lanes take one token's block of 128 columns, eight columns each. The only
differences are that no zero has a sign, and that the scales are stored [blocks, tokens].
"""

from math import nan

import tilelang.language as T
from tvm.tirx import Buffer, PrimExpr, PrimFunc

from nvfp4_linear.backends.mi300.blockwise import FP8_BLOCK, LEAST_LARGEST
from nvfp4_linear.backends.mi300.floats import (
    FNUZ_WORTH,
    constant,
    fnuz_magnitudes,
    pick_bytes,
    widen,
    with_fnuz_signs,
)
from nvfp4_linear.backends.mi300.tiling import (
    CHUNK_COLUMNS,
    CHUNK_WORDS,
    QUANTIZER_BLOCKS,
    QUANTIZER_THREADS,
    WAVE,
)
from nvfp4_linear.format import E4M3_MAX

_LANES = FP8_BLOCK // CHUNK_COLUMNS  # that share a block
_HIGH_BYTES = 0x07050301
_INFINITY = 0x7F800000


def program(dtype: str) -> PrimFunc:
    tokens, x_chunks, blocks = T.dynamic("tokens"), T.dynamic("x_chunks"), T.dynamic("blocks")

    @T.prim_func
    def nvfp4_round_tokens(
        X: T.Tensor((tokens, x_chunks, CHUNK_WORDS), T.uint32),
        Values: T.Tensor((tokens, blocks, _LANES, 2), T.uint32),
        Scales: T.Tensor((blocks, tokens), T.float32),
    ) -> None:
        workgroups = T.ceildiv(tokens * blocks, QUANTIZER_BLOCKS)
        with T.Kernel(workgroups, threads=QUANTIZER_THREADS) as at:
            thread = T.get_thread_binding()
            number, lane = at * QUANTIZER_BLOCKS + thread // _LANES, thread % _LANES
            token, block = T.truncdiv(number, blocks), T.truncmod(number, blocks)
            words = T.alloc_local((CHUNK_WORDS,), T.uint32)
            rounded = T.alloc_local((2,), T.uint32)

            for word in T.unroll(CHUNK_WORDS):
                words[word] = 0
            if token < tokens and block * _LANES + lane < x_chunks:
                for word in T.vectorized(CHUNK_WORDS):
                    words[word] = X[token, block * _LANES + lane, word]

            largest_bits = find_largest(words, thread % WAVE, dtype)
            is_finite = largest_bits < T.uint32(_INFINITY)
            largest = T.max(T.reinterpret(largest_bits, T.float32), constant(LEAST_LARGEST))
            factor = E4M3_MAX * FNUZ_WORTH / largest
            for half in T.unroll(2):
                rounded[half] = _round_four(words[2 * half], words[2 * half + 1], factor, dtype)

            if token < tokens:
                for half in T.vectorized(2):
                    Values[token, block, lane, half] = rounded[half]
                if lane == 0:
                    Scales[block, token] = T.Select(is_finite, largest / E4M3_MAX, constant(nan))

    return nvfp4_round_tokens


@T.macro
def find_largest(words: Buffer, lane: PrimExpr, dtype: str) -> PrimExpr:
    """The float32 bits of the block's largest magnitude. As an integer, NaN is largest of all."""
    largest = T.alloc_var(T.uint32, init=0)
    for word in T.unroll(CHUNK_WORDS):
        largest = T.max(largest, T.max(*_magnitude_bits(words[word])))
    for level in T.unroll(_LANES.bit_length() - 1):
        other = T.call_extern("uint32", "nvfp4::read_lane", largest, lane ^ 1 << level)
        largest = T.max(largest, other)
    return T.reinterpret(widen(largest, dtype), T.uint32)


def _magnitude_bits(pair: PrimExpr) -> tuple[PrimExpr, PrimExpr]:
    return pair & 0x7FFF, pair >> 16 & 0x7FFF


def _round_four(first: PrimExpr, second: PrimExpr, factor: PrimExpr, dtype: str) -> PrimExpr:
    four = (*_magnitude_bits(first), *_magnitude_bits(second))
    magnitudes = fnuz_magnitudes([widen(bits, dtype) * factor for bits in four])
    return with_fnuz_signs(magnitudes, pick_bytes(first, second, T.uint32(_HIGH_BYTES)))
