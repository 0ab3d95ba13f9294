"""Checks of one whole tensor against the model's sizes. `name` is the tensor's, for the refusal."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nvfp4_linear.checkpoint.layer import REMEDY
from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.format import BLOCK, padded_columns
from nvfp4_linear.weight import describe

FLOATS = (torch.bfloat16, torch.float16, torch.float32)


def expect(tensor: Tensor, name: str, dtypes: Sequence[torch.dtype], shape: list[int]) -> None:
    """Refuse a tensor of any other dtype or shape."""
    if tensor.dtype not in dtypes or list(tensor.shape) != shape:
        wanted = " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
        raise NVFP4Error(
            f"{name} is {describe(tensor)}; expected {wanted} {shape}. The tensor is damaged, or "
            f"config.json does not describe it. {REMEDY}"
        )


def expect_finite(tensor: Tensor, name: str) -> None:
    if not tensor.isfinite().all():
        raise NVFP4Error(f"{name} holds NaN or infinity; expected finite numbers. {REMEDY}")


def checked_codes(codes: Tensor, name: str, rows: int, columns: int) -> Tensor:
    """Weights in the padding mean that the checkpoint's layer is wider than the model's."""
    unpadded = _unpadded(codes, name, torch.uint8, rows, columns, BLOCK // 2)
    if codes[:, (columns + 1) // 2 :].any():
        raise NVFP4Error(
            f"{name} has weights past the model's {columns} columns; expected zeros there. {REMEDY}"
        )
    return unpadded


def checked_block_scales(scales: Tensor, name: str, rows: int, columns: int) -> Tensor:
    return _unpadded(scales, name, torch.float8_e4m3fn, rows, columns, 1)


def checked_global_scale(stored: Tensor, name: str) -> Tensor:
    expect(stored.squeeze(), name, FLOATS, [])
    return stored.squeeze().float()


def blocks_in(columns: int) -> int:
    return -(-columns // BLOCK)


def _unpadded(
    tensor: Tensor, name: str, dtype: torch.dtype, rows: int, columns: int, per_block: int
) -> Tensor:
    """Whole blocks of a matrix, whose rows may be padded to 64 columns."""
    width, padded = blocks_in(columns) * per_block, padded_columns(columns) // BLOCK * per_block
    expect(tensor, name, [dtype], [rows, padded if tensor.shape[1:] == (padded,) else width])
    return tensor[:, :width]
