"""One step of the MI300 kernel: a wave's bricks times the tile's tokens, over 128 columns.

In an MFMA, lane 16 q + r gives a quarter of the columns of row r and of token r, and gets the sums
of rows 4 q to 4 q + 3 for token r. Whatever lies beyond an edge is read from the edge instead, so
no load waits behind a branch. Such columns are then zeroed; such rows and tokens are never stored.
"""

from dataclasses import dataclass

import tilelang.language as T
from tvm.tirx import Buffer, PrimExpr

from nvfp4_linear.backends.mi300.decode import decode_to_16_bits, decode_to_fp8
from nvfp4_linear.backends.mi300.layout import BRICK_ROWS, CODE_WORDS
from nvfp4_linear.backends.mi300.tiling import CHUNK_WORDS, MFMA_TOKENS, WAVE, Tiling

_QUARTERS = WAVE // MFMA_TOKENS


@dataclass(frozen=True)
class Place:
    """Where a lane stands in the product."""

    wave: PrimExpr
    lane: PrimExpr
    first_token: PrimExpr  # of the tile
    first_brick: PrimExpr  # of the wave, counted down the matrix
    first_group: PrimExpr  # of those that the wave fetches

    @property
    def quarter(self) -> PrimExpr:
        return self.lane // MFMA_TOKENS

    def token(self, group: PrimExpr) -> PrimExpr:
        return self.first_token + group * MFMA_TOKENS + self.lane % MFMA_TOKENS

    def fragment(self, brick: PrimExpr) -> PrimExpr:
        """Which four rows of the matrix this lane has the sums of."""
        return (self.first_brick + brick) * _QUARTERS + self.quarter

    def x_chunk(self, tiling: Tiling, step: PrimExpr, chunk: PrimExpr) -> PrimExpr:
        """Where a row of X has this lane's `chunk`: in block q of the step, or in block q + 4."""
        per_block = tiling.chunks // 2
        block = (2 * step + chunk // per_block) * _QUARTERS + self.quarter
        return block * per_block + chunk % per_block


@dataclass(frozen=True)
class Inputs:
    """In global memory."""

    x: Buffer
    bricks: Buffer


@dataclass(frozen=True)
class Step:
    """A lane's share of a step, as it is stored."""

    codes: Buffer
    scales: Buffer
    x: Buffer


@T.macro
def find_place(tiling: Tiling, tile: PrimExpr, thread: PrimExpr, rows: PrimExpr) -> Place:
    """Tiles run down the rows first, so that those which run together share their tokens."""
    wave = T.call_extern("int32", "nvfp4::uniform", thread // WAVE)
    share = 0 if tiling.splits_k else wave
    tiles_down = T.ceildiv(rows, tiling.rows)
    top = T.truncmod(tile, tiles_down) * (tiling.rows // BRICK_ROWS)
    first_token = T.alloc_var(T.int32, init=T.truncdiv(tile, tiles_down) * tiling.tokens)
    first_brick = T.alloc_var(T.int32, init=top + share * tiling.bricks)
    return Place(wave, thread % WAVE, first_token, first_brick, share * tiling.fetched_groups)


@T.macro
def alloc_step(tiling: Tiling, shares_x: bool) -> Step:
    """In registers, but for an `x` that the waves share. That has room in LDS for two steps."""
    codes = T.alloc_local((tiling.bricks, CHUNK_WORDS), T.uint32)
    scales = T.alloc_local((tiling.bricks,), T.uint32)
    if shares_x:  # lane after lane, so that neither writes nor reads meet in a bank
        shape = (2, tiling.groups, tiling.chunks, WAVE, CHUNK_WORDS)
        x = T.alloc_shared(shape, T.uint32, scope="shared")
    else:
        x = T.alloc_local((tiling.fetched_groups, tiling.chunks, CHUNK_WORDS), T.uint32)
    return Step(codes, scales, x)


def _held_at(
    tiling: Tiling, place: Place, step: PrimExpr, group: PrimExpr, chunk: PrimExpr, word: PrimExpr
) -> tuple[PrimExpr, ...]:
    """The index of a word in the `x` of the step that is being multiplied."""
    return (group, chunk, word) if tiling.splits_k else (step % 2, group, chunk, place.lane, word)


@T.macro
def fetch_step(tiling: Tiling, place: Place, inputs: Inputs, step: PrimExpr, into: Step) -> None:
    last_token, last_chunk = inputs.x.shape[0] - 1, inputs.x.shape[1] - 1
    last_brick = inputs.bricks.shape[0] - 1
    for brick in T.unroll(tiling.bricks):
        down = T.min(place.first_brick + brick, last_brick)
        for word in T.vectorized(CHUNK_WORDS):
            into.codes[brick, word] = inputs.bricks[down, step, place.lane * CHUNK_WORDS + word]
        into.scales[brick] = inputs.bricks[down, step, CODE_WORDS + place.lane // 2]
    for group in T.unroll(tiling.fetched_groups):
        token = T.min(place.token(place.first_group + group), last_token)
        for chunk in T.unroll(tiling.chunks):
            across = T.min(place.x_chunk(tiling, step, chunk), last_chunk)
            for word in T.vectorized(CHUNK_WORDS):
                into.x[group, chunk, word] = inputs.x[token, across, word]
    T.call_extern("void", "nvfp4::keep_order")  # or the loads sink to where they are needed


@T.macro
def take_step(
    tiling: Tiling, place: Place, inputs: Inputs, step: PrimExpr, fetched: Step, into: Step
) -> None:
    """Wait for a step, and move it out of the way of the next."""
    for brick in T.unroll(tiling.bricks):
        for word in T.unroll(CHUNK_WORDS):
            into.codes[brick, word] = fetched.codes[brick, word]
        into.scales[brick] = fetched.scales[brick] >> T.cast(place.lane % 2 * 16, T.uint32)
    for group in T.unroll(tiling.fetched_groups):
        for chunk in T.unroll(tiling.chunks):
            if tiling.precision == "a16":  # the quantizer fills whole steps
                is_inside = place.x_chunk(tiling, step, chunk) < inputs.x.shape[1]
                for word in T.unroll(CHUNK_WORDS):
                    pair = fetched.x[group, chunk, word]
                    fetched.x[group, chunk, word] = T.Select(is_inside, pair, T.uint32(0))
            for word in T.vectorized(CHUNK_WORDS):
                at = _held_at(tiling, place, step, place.first_group + group, chunk, word)
                into.x[at] = fetched.x[group, chunk, word]


@T.macro
def multiply_step(
    tiling: Tiling, place: Place, step: PrimExpr, held: Step, sums: Buffer, dtype: str
) -> None:
    weights = T.alloc_local((tiling.bricks, tiling.chunks * CHUNK_WORDS), T.uint32)
    x = T.alloc_local((tiling.chunks * CHUNK_WORDS,), T.uint32)
    for brick in T.unroll(tiling.bricks):
        if tiling.precision == "fp8":
            decode_to_fp8(held.codes, held.scales, brick, weights)
        else:
            decode_to_16_bits(held.codes, held.scales, brick, weights, dtype)
    for group in T.unroll(tiling.groups):
        for chunk in T.unroll(tiling.chunks):
            for word in T.vectorized(CHUNK_WORDS):
                at = _held_at(tiling, place, step, group, chunk, word)
                x[chunk * CHUNK_WORDS + word] = held.x[at]
        for brick in T.unroll(tiling.bricks):
            kind = "fp8" if tiling.precision == "fp8" else dtype
            _mfmas(kind, sums, (group, brick, 0), weights, brick, x)


@T.macro
def _mfmas(kind: str, sums: Buffer, at: tuple, weights: Buffer, brick: PrimExpr, x: Buffer) -> None:
    """Add a brick times a group of tokens to the fragment `at`, two words of each at a time."""
    for pair in T.unroll(x.shape[0] // 2):
        low, high = 2 * pair, 2 * pair + 1
        words = weights[brick, low], weights[brick, high], x[low], x[high]
        T.call_extern("void", f"nvfp4::mfma_{kind}", T.address_of(sums[at]), *words)
