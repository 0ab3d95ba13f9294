"""NVFP4 as cuBLAS takes it: codes as they are stored, and scales in tiles of 128 rows x 4 blocks.

Rows are padded with zeros to a multiple of 128. Codes are uint8 [N, K/2], and scales are uint8
[N/128, K/64, 512]. In a tile, the four bytes of row r are word

    r % 32 x 4 + r // 32

The cuBLAS manual gives this under "1D Block Scaling Factors Layout".
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.format import padded_columns
from nvfp4_linear.weight import NVFP4Weight, Prepared, describe

TILE_ROWS = 128


def scale_word(row: Any) -> Any:
    """Within its tile. Takes a number or a TileLang expression."""
    return row % 32 * 4 + row % TILE_ROWS // 32


def shapes(rows: int, columns: int) -> tuple[tuple[int, int], tuple[int, int, int]]:
    """Of the codes, and of the scales."""
    down, columns = -(-rows // TILE_ROWS), padded_columns(columns)
    return (down * TILE_ROWS, columns // 2), (down, columns // 64, TILE_ROWS * 4)


def prepare(weight: NVFP4Weight) -> Prepared:
    """The codes, the swizzled scales, and the global scale as a vector."""
    down, across, _ = shape = shapes(weight.out_features, weight.in_features)[1]
    codes, scales = weight.codes, weight.scales
    if missing := -weight.out_features % TILE_ROWS:
        codes, scales = pad(codes, (0, 0, 0, missing)), pad(scales, (0, 0, 0, missing))
    if codes.data_ptr() % 16:  # a view of a file may begin anywhere
        codes = codes.clone()
    swizzled = scales.reshape(down, 4, 32, across, 4).transpose(1, 3).reshape(shape)
    held = codes, swizzled, weight.global_scale.reshape(-1)
    return Prepared(*map(Tensor.contiguous, held))


def restore(prepared: Prepared, out_features: int, in_features: int) -> NVFP4Weight:
    check(prepared, out_features, in_features)
    codes, swizzled, scale = prepared
    down, across, _ = swizzled.shape
    scales = swizzled.view(down, across, 32, 4, 4).transpose(1, 3).reshape(len(codes), across * 4)
    return NVFP4Weight(codes[:out_features], scales[:out_features], scale.squeeze(0), in_features)


def check(prepared: Prepared, out_features: int, in_features: int) -> None:
    codes, scales, scale = prepared
    expected = shapes(out_features, in_features)
    if not (
        (codes.shape, scales.shape) == expected
        and scale.shape in ((1,), (out_features,))
        and codes.dtype == scales.dtype == torch.uint8
    ):
        raise NVFP4Error(
            f"The weight and its scales are {', '.join(map(describe, prepared))}, but the sm100 "
            f"backend holds a {out_features} x {in_features} matrix as uint8 {list(expected[0])} "
            f"and {list(expected[1])}. Load weights with load_state_dict."
        )
