"""Tensor maps for TMA, made by hand because `T.tma_copy` needs a box of constant size.

Ours are as many tokens tall as a tile really has. A row that TMA must fill with zeros costs it
several times a row that it loads: on an H100, 96 tokens in a box of 128 took 1.4 times as long as
128. A panel's other rows keep stale values, which reach only sums that are never stored.
"""

import tilelang.language as T
from tvm.ir import Op
from tvm.tirx import Buffer, PrimExpr

from nvfp4_linear.backends.hopper.layout import BRICK, BRICK_WORDS

# Values of CUtensorMapDataType, CUtensorMapSwizzle and CUtensorMapL2promotion.
_UNSIGNED_TYPES = {2: 1, 4: 2}  # by size in bytes
_NO_SWIZZLE, _SWIZZLE_128B = 0, 3
_PROMOTE_128B = 2
# TileLang's eviction policies.
_EVICT_NORMAL, _EVICT_FIRST = 0, 1

_RUNS = 3  # a box is at most 256 elements wide, so a brick is moved as three runs


def load_bricks(
    W: Buffer,
    down: PrimExpr,
    across: PrimExpr,
    stages: Buffer,
    stage: PrimExpr,
    barrier: PrimExpr,
    evict_first: bool,
) -> PrimExpr:
    """Start filling `stages[stage]` from `W[down, across]` on. Bricks beyond W arrive as zeros."""
    run = BRICK_WORDS // _RUNS
    shape = run, W.shape[1] * _RUNS, W.shape[0]
    box = run, stages.shape[2] * _RUNS, stages.shape[1]
    source, target = _tensor_map(W, shape, box, _NO_SWIZZLE), stages[stage, 0, 0, 0]
    policy = _EVICT_FIRST if evict_first else _EVICT_NORMAL
    return T.tma_load(source, barrier, T.access_ptr(target, "w"), 0, across * _RUNS, down, policy)


def load_panel(
    X: Buffer,
    token: PrimExpr,
    tokens: PrimExpr,
    column: PrimExpr,
    panels: Buffer,
    panel: PrimExpr,
    barrier: PrimExpr,
) -> PrimExpr:
    """Start copying `tokens` x 64 of X to a swizzled panel. Columns beyond X arrive as zeros."""
    target = T.access_ptr(panels[panel, 0, 0], "w")
    return T.tma_load(_panel_map(X, tokens), barrier, target, column, token, _EVICT_NORMAL)


def store_panel(
    Y: Buffer, token: PrimExpr, tokens: PrimExpr, column: PrimExpr, panels: Buffer, panel: PrimExpr
) -> PrimExpr:
    """Start copying `tokens` x 64 of a swizzled panel to Y, less what lies beyond Y."""
    target, source, add = _panel_map(Y, tokens), T.access_ptr(panels[panel, 0, 0], "r"), 0
    store = Op.get("tl.tma_store")
    return T.call_intrin("handle", store, target, source, column, token, add, _EVICT_NORMAL)


def _panel_map(matrix: Buffer, tokens: PrimExpr) -> PrimExpr:
    return _tensor_map(matrix, (matrix.shape[1], matrix.shape[0]), (BRICK, tokens), _SWIZZLE_128B)


def _tensor_map(
    buffer: Buffer, shape: tuple[PrimExpr, ...], box: tuple[PrimExpr, ...], swizzle: int
) -> PrimExpr:
    """A map of a contiguous `buffer`, innermost size first. TileLang encodes it on the host."""
    size = buffer.dtype.bits // 8
    strides = [T.int64(size)]
    for extent in shape[:-1]:
        strides.append(strides[-1] * extent)
    rank = len(shape)
    return T.create_tma_descriptor(
        _UNSIGNED_TYPES[size], rank, buffer.data, *shape, *strides, *box,
        *[1] * rank,  # every element
        0,  # not interleaved
        swizzle, _PROMOTE_128B,
        0,  # fill with zeros
    )  # fmt: skip
