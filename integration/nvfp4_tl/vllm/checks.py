"""Checks of one whole tensor of a checkpoint. `name` is the tensor's, for the refusal."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nvfp4_linear.checkpoint.base import Format
from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.format import BLOCK
from nvfp4_linear.weight import describe
from nvfp4_tl.vllm import REMEDY

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_LISTED = 8  # missing tensors, in a refusal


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


def expect_codes(codes: Tensor, name: str, form: Format, rows: int, columns: int) -> None:
    """Weights in the padding mean that the checkpoint's layer is wider than the model's."""
    expect(codes, name, [torch.uint8], [rows, form.stored_columns(columns) // 2])
    if codes[:, (columns + 1) // 2 :].any():
        raise NVFP4Error(
            f"{name} has weights past the model's {columns} columns; expected zeros there. {REMEDY}"
        )


def expect_scales(scales: Tensor, name: str, form: Format, rows: int, columns: int) -> None:
    expect(scales, name, [form.scales_dtype], [rows, scales_per_row(form, columns)])


def scales_per_row(form: Format, columns: int) -> int:
    """In elements of the format's `scales_dtype`."""
    return form.stored_columns(columns) // BLOCK // form.scales_dtype.itemsize


def checked_global_scale(stored: Tensor, name: str, form: Format) -> Tensor:
    """As a float32 scalar that multiplies."""
    expect(stored.squeeze(), name, [torch.float32], [])
    return form.our_scale(stored.squeeze(), name)


def lacking(names: Sequence[str]) -> NVFP4Error:
    """The refusal of a checkpoint without these tensors."""
    more = f" and {len(names) - _LISTED} more tensors" if len(names) > _LISTED else ""
    return NVFP4Error(f"The checkpoint lacks {', '.join(names[:_LISTED])}{more}. {REMEDY}")
