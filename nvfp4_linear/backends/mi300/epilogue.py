"""The end of a tile of the MI300 kernel: add the waves' sums, scale them and store them."""

from dataclasses import dataclass

import tilelang.language as T
from tvm.tirx import Buffer, PrimExpr

from nvfp4_linear.backends.mi300.floats import FNUZ_WORTH, fma, rounded_pair, widen
from nvfp4_linear.backends.mi300.step import Place
from nvfp4_linear.backends.mi300.tiling import FRAGMENT, WAVE, Tiling
from nvfp4_linear.format import E2M1_MAX

# What the sums are still to be multiplied by.
_SUM_SCALES = {"a16": 1.0, "fp8": E2M1_MAX / FNUZ_WORTH**2}


@dataclass(frozen=True)
class Outputs:
    """In global memory. `scale` and `bias` have one value, or one for each row."""

    y: Buffer
    token_scales: Buffer  # of FP8
    exponents: Buffer
    scale: Buffer
    bias: Buffer
    has_bias: PrimExpr


def _of_row(vector: Buffer, row: PrimExpr) -> PrimExpr:
    return vector[T.min(row, vector.shape[0] - 1)]


def _inverse_power(exponent: PrimExpr) -> PrimExpr:
    return T.reinterpret(127 - T.cast(exponent, T.int32) << 23, T.float32)


@T.macro
def sum_waves(tiling: Tiling, place: Place, sums: Buffer) -> None:
    """Add every wave's sums to the first wave's, always in the same order."""
    shape = (tiling.waves, tiling.groups, tiling.bricks, WAVE, FRAGMENT)
    parts = T.alloc_shared(shape, T.float32, scope="shared")
    for group, brick in T.grid(tiling.groups, tiling.bricks):
        for row in T.vectorized(FRAGMENT):
            parts[place.wave, group, brick, place.lane, row] = sums[group, brick, row]
    T.sync_threads()
    if place.wave == 0:
        for other, group, brick in T.grid(tiling.waves - 1, tiling.groups, tiling.bricks):
            for row in T.unroll(FRAGMENT):
                sums[group, brick, row] += parts[other + 1, group, brick, place.lane, row]


@T.macro
def store_tile(tiling: Tiling, place: Place, sums: Buffer, outputs: Outputs, dtype: str) -> None:
    """Scale in float32, add the bias and round once."""
    scales = T.alloc_local((tiling.bricks, FRAGMENT), T.float32)
    biases = T.alloc_local((tiling.bricks, FRAGMENT), T.float32)
    results, pairs = T.alloc_local((FRAGMENT,), T.float32), T.alloc_local((2,), T.uint32)
    for brick, at in T.grid(tiling.bricks, FRAGMENT):
        row = place.fragment(brick) * FRAGMENT + at
        gain = _SUM_SCALES[tiling.precision] * _inverse_power(_of_row(outputs.exponents, row))
        scales[brick, at] = _of_row(outputs.scale, row) * gain
        bias = T.cast(_of_row(outputs.bias, row), T.uint32)
        biases[brick, at] = widen(T.Select(outputs.has_bias != 0, bias, T.uint32(0)), dtype)
    token_scale = T.alloc_var(T.float32, init=1)
    for group in T.unroll(tiling.groups):
        if tiling.precision == "fp8":
            token_scale = _of_row(outputs.token_scales, place.token(group))
        for brick in T.unroll(tiling.bricks):
            for at in T.unroll(FRAGMENT):
                product = sums[group, brick, at] * scales[brick, at]
                results[at] = fma(product, token_scale, biases[brick, at])
            for pair in T.unroll(2):
                pairs[pair] = rounded_pair(results[2 * pair], results[2 * pair + 1], dtype)
            token, fragment = place.token(group), place.fragment(brick)
            if token < outputs.y.shape[0] and fragment < outputs.y.shape[1]:
                for pair in T.vectorized(2):
                    outputs.y[token, fragment, pair] = pairs[pair]
