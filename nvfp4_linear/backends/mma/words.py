"""A lane's words of some bricks, from shared memory to registers."""

from dataclasses import dataclass

import tilelang.language as T
from tvm.tirx import Buffer, PrimExpr

from nvfp4_linear.backends.mma.layout import BRICK_WORDS, code_word, scale_word


@dataclass(frozen=True)
class Words:
    codes: Buffer  # [strip, the lane's four words]
    scales: Buffer  # [strip, r]


@T.macro
def read_bricks(
    stages: Buffer, stage: PrimExpr, first: PrimExpr, strips: int, brick: PrimExpr, lane: PrimExpr
) -> Words:
    """Of one `brick` in each of `strips` strips, from the `first` on."""
    codes, scales = T.alloc_local((strips, 4), T.int32), T.alloc_local((strips, 2), T.int32)
    for s in T.unroll(strips):
        for i in T.vectorized(4):
            codes[s, i] = stages[stage, first + s, brick * BRICK_WORDS + code_word(lane) + i]
        for r in T.vectorized(2):
            scales[s, r] = stages[stage, first + s, brick * BRICK_WORDS + scale_word(lane, r)]
    return Words(codes, scales)
