"""The MI300 kernel: Y = X W^T x global scale + bias, for any M, N and K, in 16 bits or in FP8.

It computes Y^T = W X^T. Weights go from global memory to the registers of the one lane that needs
them, and are decoded there. For each step of 128 columns, a wave does this:

    take_step       wait for the step, and hand its tokens on                            step.py
    fetch_step      ask for the next, which arrives during the arithmetic
    multiply_step   decode, and issue MFMAs                                              decode.py

and then it scales and stores its sums (epilogue.py).

With many tokens, the waves have different rows and share the tokens through LDS. With few, they
have different steps of the same rows, so that a small matrix fills the chip, and add up at the end.
"""

import tilelang.language as T
from tvm.tirx import Buffer, PrimExpr, PrimFunc

from nvfp4_linear.backends.mi300.epilogue import Outputs, store_tile, sum_waves
from nvfp4_linear.backends.mi300.layout import BRICK_ROWS, BRICK_WORDS
from nvfp4_linear.backends.mi300.step import (
    Inputs,
    Place,
    alloc_step,
    fetch_step,
    find_place,
    multiply_step,
    take_step,
)
from nvfp4_linear.backends.mi300.tiling import CHUNK_WORDS, FRAGMENT, Tiling


def program(tiling: Tiling, dtype: str) -> PrimFunc:
    """X is 16-bit floats, or the quantizer's bytes. Only FP8 reads TokenScales."""
    tokens, x_chunks, steps = T.dynamic("tokens"), T.dynamic("x_chunks"), T.dynamic("steps")
    bricks_down, w_rows = T.dynamic("bricks_down"), T.dynamic("w_rows")
    y_fragments = T.dynamic("y_fragments")
    scale_count, bias_count = T.dynamic("scale_count"), T.dynamic("bias_count")

    @T.prim_func
    def nvfp4_linear(
        X: T.Tensor((tokens, x_chunks, CHUNK_WORDS), T.uint32),
        TokenScales: T.Tensor((tokens,), T.float32),
        Exponents: T.Tensor((w_rows,), T.uint8),
        W: T.Tensor((bricks_down, steps, BRICK_WORDS), T.uint32),
        Scale: T.Tensor((scale_count,), T.float32),
        Bias: T.Tensor((bias_count,), T.uint16),
        Y: T.Tensor((tokens, y_fragments, 2), T.uint32),
        has_bias: T.int32,  # TileLang takes it that no tensor is empty
    ) -> None:
        rows = bricks_down * BRICK_ROWS
        with T.Kernel(tiling.tiles(tokens, rows), threads=tiling.threads) as tile:
            place = find_place(tiling, tile, T.get_thread_binding(), rows)
            inputs = Inputs(X, W)
            outputs = Outputs(Y, TokenScales, Exponents, Scale, Bias, has_bias)
            sums = T.alloc_local((tiling.groups, tiling.bricks, FRAGMENT), T.float32)
            for group, brick, row in T.grid(*sums.shape):
                sums[group, brick, row] = 0

            sum_steps(tiling, place, inputs, steps, sums, dtype)
            if tiling.splits_k:
                sum_waves(tiling, place, sums)
                if place.wave == 0:
                    store_tile(tiling, place, sums, outputs, dtype)
            else:
                store_tile(tiling, place, sums, outputs, dtype)

    return nvfp4_linear


@T.macro
def sum_steps(
    tiling: Tiling, place: Place, inputs: Inputs, steps: PrimExpr, sums: Buffer, dtype: str
) -> None:
    fetched = alloc_step(tiling, shares_x=False)
    held = alloc_step(tiling, shares_x=not tiling.splits_k)
    first, stride = (place.wave, tiling.waves) if tiling.splits_k else (0, 1)
    fetch_step(tiling, place, inputs, T.min(first, steps - 1), fetched)
    for turn in T.serial(T.ceildiv(steps - first, stride)):
        step = first + turn * stride
        take_step(tiling, place, inputs, step, fetched, held)
        if not tiling.splits_k:
            T.sync_threads()  # one is enough, because steps take turns in two halves of the LDS
        fetch_step(tiling, place, inputs, T.min(step + stride, steps - 1), fetched)
        multiply_step(tiling, place, step, held, sums, dtype)
