"""Tensor maps for TMA, made by hand because `T.tma_copy` needs a box of constant size.

Ours are as many tokens tall as a tile really has. A row that TMA must fill with zeros costs it
several times a row that it loads: on an H100, 96 tokens in a box of 128 took 1.4 times as long as
128. A stage's other rows keep stale values, which reach only outputs that are never stored.

Shapes, boxes and corners are written outermost size first, as a buffer's are.
"""

from collections.abc import Sequence

import tilelang.language as T
from tvm.ir import Op
from tvm.tirx import Buffer, BufferLoad, PrimExpr

from nvfp4_linear.backends.cuda.pipeline import Pipeline

# Values of CUtensorMapDataType and CUtensorMapL2promotion.
_UNSIGNED_TYPES = {1: 0, 2: 1, 4: 2}  # by size in bytes
_PROMOTE_128B = 2
# TileLang's eviction policies.
_EVICT_NORMAL, _EVICT_FIRST = 0, 1


def tensor_map(
    buffer: Buffer,
    box: Sequence[PrimExpr],
    shape: Sequence[PrimExpr] | None = None,
    swizzle: PrimExpr = 0,  # bytes: 0, 32, 64 or 128
) -> PrimExpr:
    """A map of a contiguous `buffer`, seen as `shape`. TileLang encodes it on the host."""
    size, extents = buffer.dtype.bits // 8, list(buffer.shape if shape is None else shape)[::-1]
    strides = [T.int64(size)]
    for extent in extents[:-1]:
        strides.append(strides[-1] * extent)
    return T.create_tma_descriptor(
        _UNSIGNED_TYPES[size], len(box), buffer.data, *extents, *strides, *box[::-1],
        *[1] * len(box),  # every element
        0,  # not interleaved
        swizzle // 32 - swizzle // 128,  # as CUtensorMapSwizzle numbers them
        _PROMOTE_128B,
        0,  # fill with zeros
    )  # fmt: skip


def load(
    source: PrimExpr,
    corner: Sequence[PrimExpr],
    target: BufferLoad,
    pipeline: Pipeline,
    stage: PrimExpr,
    evict_first: bool = False,
) -> PrimExpr:
    """Start copying a box of the map `source` to a `stage`. What lies beyond it is zeros."""
    route = source, pipeline.barriers[stage], T.access_ptr(target, "w")
    policy = _EVICT_FIRST if evict_first else _EVICT_NORMAL
    return T.tma_load(*route, *corner[::-1], policy)


def store(source: BufferLoad, target: PrimExpr, corner: Sequence[PrimExpr]) -> PrimExpr:
    """Start copying from `source` on to a box of the map `target`, less what lies beyond it."""
    route, add = (target, T.access_ptr(source, "r")), 0
    return T.call_intrin(
        "handle", Op.get("tl.tma_store"), *route, *corner[::-1], add, _EVICT_NORMAL
    )
