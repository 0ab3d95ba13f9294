"""The MI300 kernel: Y = X W^T x scales + bias, for any M, N and K, in 16 bits or in FP8.

It computes Y^T = W X^T. Weights go from global memory to the registers of the one lane that needs
them, and are decoded there. A wave runs:

    mainloop, for each K tile of 128 columns
        commit_k_tile      wait for its loads, and move it out of their registers
        load_k_tile        ask for the next, which arrives during the arithmetic
        multiply_k_tile    decode (decode.py), and issue MFMAs
    reduce_waves           if the waves split K, add their accumulators
    store_tile             scale, add the bias and round

With many tokens, the waves have different rows and share X through LDS. With few, they have
different K tiles of the same rows, so that a small matrix fills the chip.

In an MFMA, lane 16 q + r gives a quarter of the columns of row r and of token r, and accumulates
rows 4 q to 4 q + 3 for token r. Whatever lies beyond an edge is read from the edge instead, so no
load waits behind a branch. Such columns are then zeroed; such rows and tokens are never stored.
"""

from dataclasses import dataclass

import tilelang.language as T
from tvm.tirx import Buffer, PrimExpr, PrimFunc

from nvfp4_linear.backends.mi300.decode import GAINS, decode_to_16_bits, decode_to_fp8
from nvfp4_linear.backends.mi300.intrinsics import fma, rounded_pair, widen
from nvfp4_linear.backends.mi300.layout import ATOM_WORDS, CODE_WORDS, STRIP
from nvfp4_linear.backends.mi300.tiling import MFMA_TOKENS, QUAD, VECTOR_WORDS, WAVE, Tiling

_QUARTERS = WAVE // MFMA_TOKENS


def program(tiling: Tiling, dtype: str) -> PrimFunc:
    """X is 16-bit floats, or the quantizer's bytes. Only FP8 reads TokenScales."""
    tokens, x_vectors, y_quads = map(T.dynamic, ("tokens", "x_vectors", "y_quads"))
    down, k_tiles, w_rows = map(T.dynamic, ("down", "k_tiles", "w_rows"))
    scales, biases = map(T.dynamic, ("scales", "biases"))

    @T.prim_func
    def nvfp4_linear(
        X: T.Tensor((tokens, x_vectors, VECTOR_WORDS), T.uint32),
        TokenScales: T.Tensor((tokens,), T.float32),
        W: T.Tensor((down, k_tiles, ATOM_WORDS), T.uint32),
        Exponents: T.Tensor((w_rows,), T.uint8),
        Scale: T.Tensor((scales,), T.float32),
        Bias: T.Tensor((biases,), T.uint16),
        Y: T.Tensor((tokens, y_quads, 2), T.uint32),
        has_bias: T.int32,  # TileLang takes it that no tensor is empty
    ) -> None:
        rows = down * STRIP
        with T.Kernel(tiling.tiles(tokens, rows), threads=tiling.threads) as tile:
            coord = get_coord(tiling, tile, T.get_thread_binding(), rows)
            out = Epilogue(TokenScales, Exponents, Scale, Bias, has_bias, Y)
            acc = T.alloc_local((tiling.token_frags, tiling.strips, QUAD), T.float32)
            for frag, strip, i in T.grid(*acc.shape):
                acc[frag, strip, i] = 0

            mainloop(tiling, coord, X, W, acc, dtype)
            if tiling.splits_k:
                reduce_waves(tiling, coord, acc)
                if coord.wave == 0:
                    store_tile(tiling, coord, acc, out, dtype)
            else:
                store_tile(tiling, coord, acc, out, dtype)

    return nvfp4_linear


@dataclass(frozen=True)
class Coord:
    """Where a lane stands in the product."""

    wave: PrimExpr
    lane: PrimExpr
    first_token: PrimExpr  # of the tile
    first_strip: PrimExpr  # of the wave
    first_frag: PrimExpr  # of those that the wave loads

    def token(self, frag: PrimExpr) -> PrimExpr:
        return self.first_token + frag * MFMA_TOKENS + self.lane % MFMA_TOKENS

    def quad(self, strip: PrimExpr) -> PrimExpr:
        """Which four rows of the matrix this lane accumulates."""
        return (self.first_strip + strip) * _QUARTERS + self.lane // MFMA_TOKENS

    def x_vector(self, tiling: Tiling, k_tile: PrimExpr, vector: PrimExpr) -> PrimExpr:
        """Where a row of X has this lane's `vector`: in block q of the K tile, or in q + 4."""
        per_block = tiling.vectors // 2
        block = (2 * k_tile + vector // per_block) * _QUARTERS + self.lane // MFMA_TOKENS
        return block * per_block + vector % per_block


@T.macro
def get_coord(tiling: Tiling, tile: PrimExpr, thread: PrimExpr, rows: PrimExpr) -> Coord:
    """Tiles run down the rows first, so that those which run together share their tokens."""
    wave = T.call_extern("int32", "nvfp4::uniform", thread // WAVE)
    share = 0 if tiling.splits_k else wave
    tiles_down = T.ceildiv(rows, tiling.block_n)
    top = T.truncmod(tile, tiles_down) * (tiling.block_n // STRIP)
    first_token = T.alloc_var(T.int32, init=T.truncdiv(tile, tiles_down) * tiling.block_m)
    first_strip = T.alloc_var(T.int32, init=top + share * tiling.strips)
    return Coord(wave, thread % WAVE, first_token, first_strip, share * tiling.loaded_frags)


@T.macro
def mainloop(tiling: Tiling, coord: Coord, X: Buffer, W: Buffer, acc: Buffer, dtype: str) -> None:
    loading = alloc_stage(tiling, shares_x=False)
    ready = alloc_stage(tiling, shares_x=not tiling.splits_k)
    k_tiles = W.shape[1]
    first, stride = (coord.wave, tiling.waves) if tiling.splits_k else (0, 1)
    load_k_tile(tiling, coord, X, W, T.min(first, k_tiles - 1), loading)
    for i in T.serial(T.ceildiv(k_tiles - first, stride)):
        k_tile = first + i * stride
        commit_k_tile(tiling, coord, X, k_tile, loading, ready)
        if not tiling.splits_k:
            T.sync_threads()  # one is enough, because K tiles take turns in two halves of the LDS
        load_k_tile(tiling, coord, X, W, T.min(k_tile + stride, k_tiles - 1), loading)
        multiply_k_tile(tiling, coord, k_tile, ready, acc, dtype)


@dataclass(frozen=True)
class Stage:
    """A lane's share of a K tile, not yet decoded."""

    codes: Buffer
    scales: Buffer
    x: Buffer


@T.macro
def alloc_stage(tiling: Tiling, shares_x: bool) -> Stage:
    """In registers, but for an `x` that the waves share. That has room in LDS for two K tiles."""
    codes = T.alloc_local((tiling.strips, VECTOR_WORDS), T.uint32)
    scales = T.alloc_local((tiling.strips,), T.uint32)
    if shares_x:  # lane after lane, so that neither writes nor reads meet in a bank
        shape = (2, tiling.token_frags, tiling.vectors, WAVE, VECTOR_WORDS)
        x = T.alloc_shared(shape, T.uint32, scope="shared")
    else:
        x = T.alloc_local((tiling.loaded_frags, tiling.vectors, VECTOR_WORDS), T.uint32)
    return Stage(codes, scales, x)


def _x_index(
    tiling: Tiling, coord: Coord, k_tile: PrimExpr, frag: PrimExpr, vector: PrimExpr, word: PrimExpr
) -> tuple[PrimExpr, ...]:
    """Of a word in the stage that is being multiplied."""
    return (frag, vector, word) if tiling.splits_k else (k_tile % 2, frag, vector, coord.lane, word)


@T.macro
def load_k_tile(
    tiling: Tiling, coord: Coord, X: Buffer, W: Buffer, k_tile: PrimExpr, into: Stage
) -> None:
    for strip in T.unroll(tiling.strips):
        down = T.min(coord.first_strip + strip, W.shape[0] - 1)
        for word in T.vectorized(VECTOR_WORDS):
            into.codes[strip, word] = W[down, k_tile, coord.lane * VECTOR_WORDS + word]
        into.scales[strip] = W[down, k_tile, CODE_WORDS + coord.lane // 2]
    for frag in T.unroll(tiling.loaded_frags):
        token = T.min(coord.token(coord.first_frag + frag), X.shape[0] - 1)
        for vector in T.unroll(tiling.vectors):
            across = T.min(coord.x_vector(tiling, k_tile, vector), X.shape[1] - 1)
            for word in T.vectorized(VECTOR_WORDS):
                into.x[frag, vector, word] = X[token, across, word]
    T.call_extern("void", "nvfp4::keep_order")  # or the loads sink to where they are needed


@T.macro
def commit_k_tile(
    tiling: Tiling, coord: Coord, X: Buffer, k_tile: PrimExpr, loaded: Stage, into: Stage
) -> None:
    for strip in T.unroll(tiling.strips):
        for word in T.unroll(VECTOR_WORDS):
            into.codes[strip, word] = loaded.codes[strip, word]
        into.scales[strip] = loaded.scales[strip] >> T.cast(coord.lane % 2 * 16, T.uint32)
    for frag in T.unroll(tiling.loaded_frags):
        for vector in T.unroll(tiling.vectors):
            if tiling.precision == "a16":  # the quantizer fills whole K tiles
                is_inside = coord.x_vector(tiling, k_tile, vector) < X.shape[1]
                for word in T.unroll(VECTOR_WORDS):
                    pair = loaded.x[frag, vector, word]
                    loaded.x[frag, vector, word] = T.Select(is_inside, pair, T.uint32(0))
            for word in T.vectorized(VECTOR_WORDS):
                at = _x_index(tiling, coord, k_tile, coord.first_frag + frag, vector, word)
                into.x[at] = loaded.x[frag, vector, word]


@T.macro
def multiply_k_tile(
    tiling: Tiling, coord: Coord, k_tile: PrimExpr, stage: Stage, acc: Buffer, dtype: str
) -> None:
    mfma = "nvfp4::mfma_" + ("fp8" if tiling.precision == "fp8" else dtype)
    w = T.alloc_local((tiling.strips, tiling.vectors * VECTOR_WORDS), T.uint32)
    x = T.alloc_local((tiling.vectors * VECTOR_WORDS,), T.uint32)
    for strip in T.unroll(tiling.strips):
        if tiling.precision == "fp8":
            decode_to_fp8(stage.codes, stage.scales, strip, w)
        else:
            decode_to_16_bits(stage.codes, stage.scales, strip, w, dtype)
    for frag in T.unroll(tiling.token_frags):
        for vector in T.unroll(tiling.vectors):
            for word in T.vectorized(VECTOR_WORDS):
                at = _x_index(tiling, coord, k_tile, frag, vector, word)
                x[vector * VECTOR_WORDS + word] = stage.x[at]
        for strip in T.unroll(tiling.strips):
            for i in T.unroll(x.shape[0] // 2):
                operands = w[strip, 2 * i], w[strip, 2 * i + 1], x[2 * i], x[2 * i + 1]
                T.call_extern("void", mfma, T.address_of(acc[frag, strip, 0]), *operands)


@T.macro
def reduce_waves(tiling: Tiling, coord: Coord, acc: Buffer) -> None:
    """Add every wave's accumulators to the first wave's, always in the same order."""
    frags, strips = tiling.token_frags, tiling.strips
    partials = T.alloc_shared((tiling.waves, frags, strips, WAVE, QUAD), T.float32, scope="shared")
    for frag, strip in T.grid(frags, strips):
        for i in T.vectorized(QUAD):
            partials[coord.wave, frag, strip, coord.lane, i] = acc[frag, strip, i]
    T.sync_threads()
    if coord.wave == 0:
        for other, frag, strip in T.grid(tiling.waves - 1, frags, strips):
            for i in T.unroll(QUAD):
                acc[frag, strip, i] += partials[other + 1, frag, strip, coord.lane, i]


@dataclass(frozen=True)
class Epilogue:
    """Y = accumulator x 2^-exponent x Scale x token's scale + Bias. Scale may be one value."""

    TokenScales: Buffer
    Exponents: Buffer
    Scale: Buffer
    Bias: Buffer
    has_bias: PrimExpr
    Y: Buffer


@T.macro
def store_tile(tiling: Tiling, coord: Coord, acc: Buffer, out: Epilogue, dtype: str) -> None:
    scales = T.alloc_local((tiling.strips, QUAD), T.float32)
    biases = T.alloc_local((tiling.strips, QUAD), T.float32)
    results, pairs = T.alloc_local((QUAD,), T.float32), T.alloc_local((2,), T.uint32)
    for strip, i in T.grid(tiling.strips, QUAD):
        row = coord.quad(strip) * QUAD + i
        power = T.reinterpret(127 - T.cast(_clamped(out.Exponents, row), T.int32) << 23, T.float32)
        scales[strip, i] = _clamped(out.Scale, row) * (GAINS[tiling.precision] * power)
        bias = T.cast(_clamped(out.Bias, row), T.uint32)
        biases[strip, i] = widen(T.Select(out.has_bias != 0, bias, T.uint32(0)), dtype)
    token_scale = T.alloc_var(T.float32, init=1)
    for frag in T.unroll(tiling.token_frags):
        if tiling.precision == "fp8":
            token_scale = _clamped(out.TokenScales, coord.token(frag))
        for strip in T.unroll(tiling.strips):
            for i in T.unroll(QUAD):
                product = acc[frag, strip, i] * scales[strip, i]
                results[i] = fma(product, token_scale, biases[strip, i])
            for i in T.unroll(2):
                pairs[i] = rounded_pair(results[2 * i], results[2 * i + 1], dtype)
            token, quad = coord.token(frag), coord.quad(strip)
            if token < out.Y.shape[0] and quad < out.Y.shape[1]:
                for i in T.vectorized(2):
                    out.Y[token, quad, i] = pairs[i]


def _clamped(vector: Buffer, index: PrimExpr) -> PrimExpr:
    return vector[T.min(index, vector.shape[0] - 1)]
