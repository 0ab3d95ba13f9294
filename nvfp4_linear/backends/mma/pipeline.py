"""The main loop: a warpgroup fills a ring of stages by `cp.async`; warps decode and multiply."""

from dataclasses import dataclass

import tilelang.language as T
from tvm.tirx import Buffer, PrimExpr

from nvfp4_linear.backends.cuda.compiler import call
from nvfp4_linear.backends.cuda.pairs import MMA_TYPES
from nvfp4_linear.backends.cuda.ring import Ring
from nvfp4_linear.backends.cuda.tiling import WARP, WARPGROUP
from nvfp4_linear.backends.cuda.walk import Piece, Walk, first_strip
from nvfp4_linear.backends.mma.decode import decode_word, row_scales
from nvfp4_linear.backends.mma.layout import BRICK, BRICK_WORDS, STRIP, code_word
from nvfp4_linear.backends.mma.tiling import OCTET, WarpPlace, WarpTiling, first_sum
from nvfp4_linear.backends.mma.words import read_bricks

_CHUNK_WORDS, _CHUNK_COLUMNS = 4, 8  # what one copy or load of 16 bytes moves


@dataclass(frozen=True)
class Stages:
    ring: Ring
    x: Buffer  # a stage is one [tokens, 64] panel for each brick across
    bricks: Buffer


@T.macro
def alloc_stages(tiling: WarpTiling, ring: Ring, dtype: str) -> Stages:
    x = T.alloc_shared((tiling.stages, tiling.step_bricks, tiling.tokens, BRICK), dtype)
    stage_shape = (tiling.rows // STRIP, tiling.step_bricks * BRICK_WORDS)
    bricks = T.alloc_shared((tiling.stages, *stage_shape), T.int32)
    return Stages(ring, x, bricks)


def _panel_column(token: PrimExpr, chunk: PrimExpr) -> PrimExpr:
    """Odd tokens swap their halves, so that two tokens' same half lie in different banks."""
    return (chunk + token % 2 * 4) % 8 * _CHUNK_COLUMNS


@T.macro
def load_stage(
    tiling: WarpTiling,
    stages: Stages,
    walk: Walk,
    X: Buffer,
    W: Buffer,
    stage: PrimExpr,
    piece: Piece,
    step: PrimExpr,
) -> None:
    """Bricks beyond W, and columns beyond X, arrive as zeros. Other tokens' rows are left stale."""
    thread = T.get_thread_binding() % WARPGROUP
    run = tiling.step_bricks * BRICK_WORDS  # a warp takes a strip's words at a time
    for i in T.unroll(tiling.rows // STRIP * WARP // WARPGROUP):
        strip = i * (WARPGROUP // WARP) + thread // WARP
        down = first_strip(walk, piece, STRIP) + strip
        words_left = T.Select(down < W.shape[0], W.shape[1] * BRICK_WORDS - step * run, 0)
        for j in T.unroll(T.ceildiv(run, WARP * _CHUNK_WORDS)):
            word = (j * WARP + thread % WARP) * _CHUNK_WORDS
            if word < run:
                target, source = stages.bricks[stage, strip, word], W[down, 0, step * run + word]
                _copy(target, source, _CHUNK_WORDS, word < words_left)

    token_chunks = tiling.depth // _CHUNK_COLUMNS
    chunk = thread % token_chunks
    column = step * tiling.depth + chunk * _CHUNK_COLUMNS
    for i in T.unroll(tiling.tokens * token_chunks // WARPGROUP):
        token = i * (WARPGROUP // token_chunks) + thread // token_chunks
        if token < T.min(walk.tile_tokens, X.shape[0] - piece.token):
            panel_chunk = stages.x[stage, chunk // 8, token, _panel_column(token, chunk)]
            _copy(panel_chunk, X[piece.token + token, column], _CHUNK_COLUMNS, column < X.shape[1])
    call("arrive_after_copies", stages.ring.full(stage))


def _copy(target: PrimExpr, source: PrimExpr, elements: int, is_there: PrimExpr) -> PrimExpr:
    pointers = T.access_ptr(target, "w", elements), T.access_ptr(source, "r", elements)
    return T.ptx_cp_async(*pointers, elements, is_there)


@T.macro
def multiply_stage(
    tiling: WarpTiling, stages: Stages, stage: PrimExpr, place: WarpPlace, sums: Buffer
) -> None:
    """A lane's word holds eight columns, so it multiplies them by 16 bytes of a token."""
    dtype, g, t = stages.x.dtype, place.lane // 4, place.lane % 4
    operands = T.alloc_local((tiling.strips * 8,), T.uint32)
    x = T.alloc_local((_CHUNK_COLUMNS,), dtype)
    for across in T.unroll(tiling.across):
        brick = place.brick + across
        w = read_bricks(stages.bricks, stage, place.strip, tiling.strips, brick, place.lane)
        for half in T.unroll(2):
            for s in T.unroll(tiling.strips):
                pair = row_scales(w.scales[s, 0], w.scales[s, 1], 2 * half + t // 2, dtype)
                for r in T.unroll(2):
                    decode_word(w.codes[s, code_word(0, half, r)], pair, r, operands, 8 * s, dtype)
            for octet in T.unroll(tiling.octets):
                token, column = (place.octet + octet) * OCTET + g, _panel_column(g, 4 * half + t)
                for i in T.vectorized(_CHUNK_COLUMNS):
                    x[i] = stages.x[stage, brick, token, column + i]
                for k in T.unroll(2):
                    for s in T.unroll(tiling.strips):
                        _mma(operands, 8 * s + 4 * k, x, 4 * k, sums, first_sum(tiling, s, octet))


def _mma(
    weights: Buffer, at: PrimExpr, x: Buffer, column: PrimExpr, sums: Buffer, first: PrimExpr
) -> PrimExpr:
    kind = MMA_TYPES[str(x.dtype)]
    return T.ptx_mma(
        "float32", "m16n8k16", "row", "col", kind, kind, "fp32",
        weights.data, at, x.data, column, sums.data, first, False,
    )  # fmt: skip
