"""A checkpoint's tensors without their values: names, types and shapes."""

import math
import reprlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

import torch
from safetensors import SafetensorError, safe_open

from nvfp4_linear.errors import NVFP4Error

LONGEST_NAME = 512
_MOST_AXES = 32
_LARGEST_EMPTY = 2**24  # the file's size bounds a tensor's sides, unless one of them is 0
DTYPES = {  # as safetensors spells them
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}


class Spec(NamedTuple):
    """A tensor without its values."""

    dtype: torch.dtype
    shape: tuple[int, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Self:
        return cls(tensor.dtype, tuple(tensor.shape))

    @classmethod
    def parse(cls, name: str, dtype: str, shape: Sequence[int]) -> Self:
        """From an entry of a header, wherever that was read."""
        if dtype == "F4" and shape and type(shape[-1]) is int:  # it counts codes, two to a byte
            dtype, shape = "U8", [*shape[:-1], shape[-1] // 2]
        if dtype not in DTYPES:
            raise NVFP4Error(
                f"{name} has the type {dtype}, which this release cannot read. Use a bfloat16, "
                "float16 or float32 copy of the model."
            )
        if len(shape) > _MOST_AXES or not all(type(side) is int and side >= 0 for side in shape):
            raise NVFP4Error(
                f"{name} is shaped {reprlib.repr(shape)}; expected up to {_MOST_AXES} sizes. Fetch "
                "it again."
            )
        spec = cls(DTYPES[dtype], tuple(shape))
        if spec.numel == 0 and math.prod(filter(None, shape)) > _LARGEST_EMPTY:
            raise NVFP4Error(f"{name} is {spec}, which no model has. Fetch it again.")
        return spec

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')} {list(self.shape)}"

    @property
    def is_wide_float(self) -> bool:
        return self.dtype.is_floating_point and self.dtype.itemsize > 1

    @property
    def is_narrow(self) -> bool:
        """Whether it has a byte an element, as packed codes and FP8 weights do."""
        return self.dtype.itemsize == 1 and self.dtype != torch.bool

    @property
    def is_bytes(self) -> bool:
        return self.dtype in (torch.uint8, torch.int8)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize


def read_specs(path: Path) -> dict[str, Spec]:
    """Check a safetensors file, and list its tensors in the order of their bytes."""
    try:
        with safe_open(path, framework="numpy") as file:  # "pt" would reserve the file's size
            entries = {name: file.get_slice(name) for name in file.offset_keys()}
    except SafetensorError as error:
        raise NVFP4Error(
            f"{path} is truncated or is not a safetensors file ({error}). Fetch it again."
        ) from None
    except OSError as error:
        raise NVFP4Error(
            f"{path} cannot be read ({error}). Fetch it again, or check its permissions."
        ) from None
    return {
        name: Spec.parse(f"{name} in {path}", entry.get_dtype(), entry.get_shape())
        for name, entry in entries.items()
    }
