"""The MI300 kernel: Y = X W^T x scales + bias, for any M, N and K, in 16 bits or in FP8.

It computes Y^T = W X^T. Weights go from global memory to the registers of the one lane that needs
them, and are decoded there. A wave runs:

    mainloop, for each K tile of 128 columns
        commit_k_tile      wait for its loads, and move it out of their registers
        load_k_tile        ask for the next, which arrives during the arithmetic
        multiply_k_tile    decode (decode.py), and issue MFMAs
    reduce_waves           if the waves split K, add their accumulators
    store_tile             scale, add the bias and round

With many tokens, the waves have different rows and share X through LDS. With fewer, they have
different K tiles of the same rows, so that a small matrix fills the chip. Given a `Routing`, each
tile has the tokens of one expert.

In an MFMA, lane 16 q + r gives a quarter of the columns of row r and of token r, and accumulates
rows 4 q to 4 q + 3 for token r. A row or a token beyond an edge is read from the edge instead, so
no load waits behind a branch, and is never stored.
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
    """X is 16-bit floats, or the quantizer's bytes, padded with zeros to whole K tiles.

    A plain matrix is one expert. TileLang takes it that no tensor is empty, so flags say which are.
    The host passes sizes by name, and TileLang renames one that is bound to another variable.
    """
    tokens, routes, starts, y_quads = map(T.dynamic, ("tokens", "routes", "starts", "y_quads"))
    experts, down, k_tiles = map(T.dynamic, ("experts", "down", "k_tiles"))
    rows, scales = map(T.dynamic, ("rows", "scales"))

    @T.prim_func
    def nvfp4_linear(
        X: T.Tensor((tokens, k_tiles, tiling.vectors * _QUARTERS, VECTOR_WORDS), T.uint32),
        TokenScales: T.Tensor((tokens,), T.float32),
        W: T.Tensor((experts, down, k_tiles, ATOM_WORDS), T.uint32),
        Exponents: T.Tensor((experts, rows), T.uint8),
        Scale: T.Tensor((experts, scales), T.float32),
        Bias: T.Tensor((experts, rows), T.uint16),
        Y: T.Tensor((routes, y_quads, 2), T.uint32),
        Ids: T.Tensor((routes,), T.int32),
        Order: T.Tensor((routes,), T.int64),
        Starts: T.Tensor((starts,), T.int64),
        Weights: T.Tensor((routes,), T.float32),
        top: T.int32,
        has_bias: T.int32,
        has_weights: T.int32,
        tiles: T.int32,
    ) -> None:
        with T.Kernel(tiles, threads=tiling.threads) as tile:
            coord = get_coord(tiling, tile, W, Routing(Ids, Order, Starts, top))
            out = Epilogue(TokenScales, Exponents, Scale, Bias, has_bias, Weights, has_weights, Y)
            if coord.expert >= 0 and coord.expert < experts:
                acc = T.alloc_local((tiling.token_frags, tiling.strips, QUAD), T.float32)
                for frag, strip, i in T.grid(*acc.shape):
                    acc[frag, strip, i] = 0

                mainloop(tiling, coord, X, W, acc, dtype)
                if tiling.splits_k:
                    total = reduce_waves(tiling, coord, acc)
                    if coord.wave < tiling.token_frags:
                        store_tile(tiling, coord, coord.wave, total, out, dtype)
                else:
                    store_tile(tiling, coord, 0, acc, out, dtype)

    return nvfp4_linear


@dataclass(frozen=True)
class Routing:
    """As `launch.Routing`. With a `top` of 0 there is none, and a route is simply a token."""

    Ids: Buffer
    Order: Buffer
    Starts: Buffer
    top: PrimExpr


@dataclass(frozen=True)
class Coord:
    """Where a lane stands in the product. Its tile has the sorted routes from `begin` to `end`."""

    wave: PrimExpr
    lane: PrimExpr
    routing: Routing
    expert: PrimExpr
    begin: PrimExpr
    end: PrimExpr
    first_strip: PrimExpr  # of the wave
    first_frag: PrimExpr  # of those that the wave loads

    def position(self, frag: PrimExpr) -> PrimExpr:
        return self.begin + frag * MFMA_TOKENS + self.lane % MFMA_TOKENS

    def quad(self, strip: PrimExpr) -> PrimExpr:
        """Which four rows of the matrix this lane accumulates."""
        return (self.first_strip + strip) * _QUARTERS + self.lane // MFMA_TOKENS

    def x_vector(self, tiling: Tiling, vector: PrimExpr) -> PrimExpr:
        """Where a token's K tile has this lane's `vector`: in block q, or in block q + 4."""
        per_block = tiling.vectors // 2
        block = vector // per_block * _QUARTERS + self.lane // MFMA_TOKENS
        return block * per_block + vector % per_block


@T.macro
def get_coord(tiling: Tiling, tile: PrimExpr, W: Buffer, routing: Routing) -> Coord:
    """Tiles run down the rows first, so that those which run together share their tokens."""
    thread = T.get_thread_binding()
    wave = T.call_extern("int32", "nvfp4::uniform", thread // WAVE)
    share = 0 if tiling.splits_k else wave
    tile_strips = tiling.block_n // STRIP
    tiles_down = T.ceildiv(W.shape[1], tile_strips)
    tile_m, tile_n = T.truncdiv(tile, tiles_down), T.truncmod(tile, tiles_down)
    first_strip = T.alloc_var(T.int32, init=tile_n * tile_strips + share * tiling.strips)
    expert, begin, end = T.alloc_var(T.int32), T.alloc_var(T.int32), T.alloc_var(T.int32)
    if routing.top > 0:
        begin = T.cast(routing.Starts[tile_m], T.int32)
        end = T.cast(routing.Starts[tile_m + 1], T.int32)
        expert = T.if_then_else(begin < end, routing.Ids[begin], -1)
    else:
        expert, begin = 0, tile_m * tiling.block_m
        end = T.min(begin + tiling.block_m, routing.Order.shape[0])
    first_frag = share * tiling.loaded_frags
    return Coord(wave, thread % WAVE, routing, expert, begin, end, first_strip, first_frag)


@T.macro
def get_route(coord: Coord, frag: PrimExpr) -> tuple[PrimExpr, PrimExpr]:
    """This lane's row of Y, and its row of X."""
    route = T.alloc_var(T.int32, init=T.min(coord.position(frag), coord.end - 1))
    token = T.alloc_var(T.int32, init=route)
    if coord.routing.top > 0:
        route = T.cast(coord.routing.Order[route], T.int32)
        token = T.truncdiv(route, coord.routing.top)
    return route, token


@T.macro
def mainloop(tiling: Tiling, coord: Coord, X: Buffer, W: Buffer, acc: Buffer, dtype: str) -> None:
    x_rows = T.alloc_local((tiling.loaded_frags,), T.int32)
    for frag in T.unroll(tiling.loaded_frags):
        x_rows[frag] = get_route(coord, coord.first_frag + frag)[1]
    loading = alloc_stage(tiling, shares_x=False)
    ready = alloc_stage(tiling, shares_x=not tiling.splits_k)
    k_tiles = W.shape[2]
    first, stride = (coord.wave, tiling.waves) if tiling.splits_k else (0, 1)
    load_k_tile(tiling, coord, X, x_rows, W, first, loading)
    for i in T.serial(T.ceildiv(k_tiles - first, stride)):
        k_tile = first + i * stride
        commit_k_tile(tiling, coord, k_tile, loading, ready)
        if not tiling.splits_k:
            T.sync_threads()  # one is enough, because K tiles take turns in two halves of the LDS
        load_k_tile(tiling, coord, X, x_rows, W, k_tile + stride, loading)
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
    tiling: Tiling,
    coord: Coord,
    X: Buffer,
    x_rows: Buffer,
    W: Buffer,
    k_tile: PrimExpr,
    into: Stage,
) -> None:
    # In a variable, an index stays a 32-bit scalar. TileLang would take the minimum in 64 bits.
    k = T.alloc_var(T.int32, init=T.min(k_tile, W.shape[2] - 1))
    for strip in T.unroll(tiling.strips):
        n = T.alloc_var(T.int32, init=T.min(coord.first_strip + strip, W.shape[1] - 1))
        for word in T.vectorized(VECTOR_WORDS):
            into.codes[strip, word] = W[coord.expert, n, k, coord.lane * VECTOR_WORDS + word]
        into.scales[strip] = W[coord.expert, n, k, CODE_WORDS + coord.lane // 2]
    for frag in T.unroll(tiling.loaded_frags):
        for vector in T.unroll(tiling.vectors):
            for word in T.vectorized(VECTOR_WORDS):
                at = coord.x_vector(tiling, vector)
                into.x[frag, vector, word] = X[x_rows[frag], k, at, word]
    T.call_extern("void", "nvfp4::keep_order")  # or the loads sink to where they are needed


@T.macro
def commit_k_tile(
    tiling: Tiling, coord: Coord, k_tile: PrimExpr, loaded: Stage, into: Stage
) -> None:
    for strip in T.unroll(tiling.strips):
        for word in T.unroll(VECTOR_WORDS):
            into.codes[strip, word] = loaded.codes[strip, word]
        into.scales[strip] = loaded.scales[strip] >> T.cast(coord.lane % 2 * 16, T.uint32)
    for frag in T.unroll(tiling.loaded_frags):
        for vector in T.unroll(tiling.vectors):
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
def reduce_waves(tiling: Tiling, coord: Coord, acc: Buffer) -> Buffer:
    """Wave f gets the total of every wave's fragment f, always added in the same order."""
    total = T.alloc_local((1, tiling.strips, QUAD), T.float32)
    shape = (min(tiling.token_frags, 2), tiling.waves, tiling.strips, WAVE, QUAD)
    partials = T.alloc_shared(shape, T.float32, scope="shared")
    for frag in T.unroll(tiling.token_frags):
        for strip in T.unroll(tiling.strips):
            for i in T.vectorized(QUAD):
                partials[frag % 2, coord.wave, strip, coord.lane, i] = acc[frag, strip, i]
        T.sync_threads()  # one is enough here too
        if coord.wave == frag:
            for strip, i in T.grid(tiling.strips, QUAD):
                total[0, strip, i] = partials[frag % 2, 0, strip, coord.lane, i]
            for other, strip, i in T.grid(tiling.waves - 1, tiling.strips, QUAD):
                total[0, strip, i] += partials[frag % 2, other + 1, strip, coord.lane, i]
    return total


@dataclass(frozen=True)
class Epilogue:
    """Y = (accumulator x 2^-exponent x Scale x token's scale + Bias) x route's weight."""

    TokenScales: Buffer  # of FP8
    Exponents: Buffer
    Scale: Buffer  # for each row, or one for all
    Bias: Buffer
    has_bias: PrimExpr
    Weights: Buffer
    has_weights: PrimExpr
    Y: Buffer


@T.macro
def store_tile(
    tiling: Tiling, coord: Coord, first_frag: PrimExpr, acc: Buffer, out: Epilogue, dtype: str
) -> None:
    scales, biases = load_row_terms(tiling, coord, out, dtype)
    results, pairs = T.alloc_local((QUAD,), T.float32), T.alloc_local((2,), T.uint32)
    for frag in T.unroll(acc.shape[0]):
        route, token = get_route(coord, first_frag + frag)
        token_scale, weight = T.alloc_var(T.float32, init=1), T.alloc_var(T.float32, init=1)
        if tiling.precision == "fp8":
            token_scale = out.TokenScales[token]
        if out.has_weights != 0:
            weight = out.Weights[route]
        for strip in T.unroll(tiling.strips):
            for i in T.unroll(QUAD):
                product = acc[frag, strip, i] * scales[strip, i]
                results[i] = fma(product, token_scale, biases[strip, i]) * weight
            for i in T.unroll(2):
                pairs[i] = rounded_pair(results[2 * i], results[2 * i + 1], dtype)
            if coord.position(first_frag + frag) < coord.end and coord.quad(strip) < out.Y.shape[1]:
                for i in T.vectorized(2):
                    out.Y[route, coord.quad(strip), i] = pairs[i]


@T.macro
def load_row_terms(
    tiling: Tiling, coord: Coord, out: Epilogue, dtype: str
) -> tuple[Buffer, Buffer]:
    scales = T.alloc_local((tiling.strips, QUAD), T.float32)
    biases = T.alloc_local((tiling.strips, QUAD), T.float32)
    for strip, i in T.grid(tiling.strips, QUAD):
        exponent = T.cast(_of_row(out.Exponents, coord, strip, i), T.int32)
        gain = GAINS[tiling.precision] * T.reinterpret(127 - exponent << 23, T.float32)
        scales[strip, i], biases[strip, i] = _of_row(out.Scale, coord, strip, i) * gain, 0
    if out.has_bias != 0:
        for strip, i in T.grid(tiling.strips, QUAD):
            biases[strip, i] = widen(T.cast(_of_row(out.Bias, coord, strip, i), T.uint32), dtype)
    return scales, biases


def _of_row(terms: Buffer, coord: Coord, strip: PrimExpr, i: PrimExpr) -> PrimExpr:
    return terms[coord.expert, T.min(coord.quad(strip) * QUAD + i, terms.shape[1] - 1)]
