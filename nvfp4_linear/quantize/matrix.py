"""Quantize one matrix, a few rows at a time, on the device that holds it."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.format import (
    BLOCK,
    E2M1_MAX,
    E4M3_MAX,
    decode_e4m3,
    encode_e2m1,
    pack_codes,
    padded_columns,
)
from nvfp4_linear.quantize.scales import four_or_six_scales, plain_scales, searched_scales
from nvfp4_linear.weight import NVFP4Weight, row_spans

METHODS = {"search": searched_scales, "rtn": plain_scales}
_CHOOSERS = METHODS | {"four_or_six": four_or_six_scales}  # which is for activations


def absmax(matrix: Tensor, name: str = "weight") -> Tensor:
    """The largest magnitude, as a float32 scalar. Refuses a matrix that cannot be quantized."""
    if matrix.ndim != 2 or not matrix.is_floating_point() or matrix.itemsize < 2:
        raise NVFP4Error(
            f"{name} is {matrix.dtype} {list(matrix.shape)}; expected a matrix of bfloat16, "
            "float16 or float32. Quantize the original, unquantized weights."
        )
    if matrix.is_meta:
        raise NVFP4Error(f"{name} is on the meta device and has no values. Load it first.")
    if matrix.numel() == 0:
        return matrix.new_zeros((), dtype=torch.float32)
    largest = torch.stack(matrix.detach().aminmax()).abs().max().float()
    if not largest.isfinite():
        row, column = (~matrix.float().isfinite()).nonzero()[0].tolist()
        raise NVFP4Error(
            f"{name} holds {matrix[row, column].item()} at row {row}, column {column}; expected "
            "finite weights. The source is damaged: fetch or export it again."
        )
    return largest


def global_scale_for(largest: Tensor, block_scale: float = E4M3_MAX) -> Tensor:
    """The global scale under which `largest` is the largest code times `block_scale`."""
    scale = (largest.double() / (E2M1_MAX * block_scale)).float()
    return torch.where(largest > 0, scale.clamp(min=torch.finfo(torch.float32).tiny), 1.0)


@torch.no_grad()
def quantize(
    matrix: Tensor,
    method: str = "search",
    global_scale: Tensor | None = None,
    name: str = "weight",
) -> NVFP4Weight:
    """Round `matrix` [N, K] to NVFP4. Layers that share a scalar `global_scale` pass it in."""
    if method not in METHODS:
        raise NVFP4Error(f"There is no method {method!r}; choose from {', '.join(METHODS)}.")
    largest = absmax(matrix, name)
    if global_scale is None:
        global_scale = global_scale_for(largest)
    rows, columns = matrix.shape
    result = NVFP4Weight.zeros(rows, columns, matrix.device)
    result.global_scale.copy_(global_scale)
    for span in _spans(matrix):
        # In a transposed view, sums would go in another order and break ties differently.
        scaled = matrix[span].contiguous().float() / result.global_scale
        result.codes[span], result.scales[span] = round_rows(scaled, method)
    return result


def round_rows(scaled: Tensor, method: str) -> tuple[Tensor, Tensor]:
    """The packed codes and the scale bytes of rows that are divided by their global scale."""
    columns = padded_columns(scaled.shape[1])
    blocks = pad(scaled, (0, columns - scaled.shape[1])).unflatten(1, (columns // BLOCK, BLOCK))
    scales = _CHOOSERS[method](blocks.abs())
    codes = encode_e2m1(blocks / decode_e4m3(scales).unsqueeze(2))
    is_used = codes.amax(dim=2) > 0  # a block of zeros is all zeros
    return pack_codes(codes.flatten(1)), scales * is_used


@torch.no_grad()
def squared_error(matrix: Tensor, quantized: NVFP4Weight) -> tuple[float, float]:
    """The sums of squares of the error and of `matrix`: weight error is the root of their ratio."""
    sums = torch.zeros(2, dtype=torch.float64, device=matrix.device)
    for span in _spans(matrix):
        original = matrix[span].double()
        sums[0] += (original - quantized.rows(span).dequantize()).square_().sum()
        sums[1] += original.square().sum()
    return float(sums[0]), float(sums[1])


def _spans(matrix: Tensor) -> Iterator[slice]:
    """A CPU wants its passes to stay in cache; a GPU wants few launches."""
    rows, columns = matrix.shape
    return row_spans(rows, columns, 1 << 18 if matrix.is_cpu else 1 << 23)
