"""Products for the MI300 kernels, and the error that they are allowed."""

import torch
from torch import Tensor

from nvfp4_linear.backends.mi300 import layout
from nvfp4_linear.backends.mi300.launch import Kernels, kernels_for
from nvfp4_linear.backends.mi300.tiling import Tiling
from nvfp4_linear.backends.reference import rounded_tokens, rounded_weight
from nvfp4_linear.format import BLOCK, padded_columns
from nvfp4_linear.weight import NVFP4Weight

CPU = torch.device("cpu")
DTYPES = [torch.bfloat16, torch.float16]


def random_weight(rows: int, columns: int, scale_per_row: bool = False) -> NVFP4Weight:
    """Any codes, in the padding too. Each row has its own range of scales."""
    blocks = padded_columns(columns) // BLOCK
    codes = torch.randint(256, (rows, blocks * BLOCK // 2), dtype=torch.uint8)
    scales = (torch.randint(0x30, 0x7F, (rows, 1)) - torch.randint(24, (rows, blocks))).byte()
    return NVFP4Weight(
        codes, scales, (torch.rand(rows if scale_per_row else ()) + 1) / 999, columns
    )


def kernels(dtype: torch.dtype) -> Kernels:
    return kernels_for(CPU, "gfx942", dtype, "auto")


def multiply(tiling: Tiling, x: Tensor, weight: NVFP4Weight, bias: Tensor | None = None) -> Tensor:
    return kernels(x.dtype).multiply(tiling, x, layout.prepare(weight), bias)


def assert_is_product(
    y: Tensor, x: Tensor, weight: NVFP4Weight, bias: Tensor | None, precision: str
) -> None:
    """`y` is the reference's rounded operands, multiplied in float32 and rounded once.

    An MFMA adds 16 or 32 products. Each, and each scale, may lose one float32 last place.
    """
    assert (y.dtype, y.shape, y.is_contiguous()) == (x.dtype, (len(x), weight.out_features), True)
    output = torch.finfo(x.dtype)
    x, matrix = rounded_tokens(x, precision).double(), rounded_weight(weight, precision).double()
    bias = torch.zeros(()) if bias is None else bias.double()
    exact, magnitude = x @ matrix.T + bias, x.abs() @ matrix.abs().T + bias.abs()
    summing = (weight.in_features / 16 + 8) * torch.finfo(torch.float32).eps * magnitude
    rounding = output.eps / 2 * (exact.abs() + summing).clamp(min=output.smallest_normal)
    within = (y - exact).abs() <= summing + rounding
    assert within.all(), f"got {y[~within][:4]}, expected {exact[~within][:4]}"
