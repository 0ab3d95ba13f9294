"""Where each tensor lies in a safetensors file.

    | header length, 8 bytes | JSON header | tensor | tensor | ...

The safetensors library checks and parses the header. We move the bytes ourselves, because as of 0.8
it cannot do so in little memory: `mmap` reserves the whole file and keeps each page that was read,
`pread` reads a whole tensor for every slice of it, and writing takes all tensors at once.
"""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, Self

import torch
from safetensors import SafetensorError, safe_open

from nvfp4_linear.errors import NVFP4Error
from weight_tools.storage.files import refuse_oversized, require_file

_LENGTH_BYTES = 8
_LARGEST_EMPTY = 2**31  # the file's size bounds a tensor's sides, unless one of them is 0
DTYPES = {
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
    "F8_E5M2": torch.float8_e5m2,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
}
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class Spec(NamedTuple):
    """A tensor without its values."""

    dtype: torch.dtype
    shape: tuple[int, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Self:
        return cls(tensor.dtype, tuple(tensor.shape))

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')} {list(self.shape)}"

    @property
    def is_wide_float(self) -> bool:
        return self.dtype.is_floating_point and self.dtype.itemsize > 1

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Place(NamedTuple):
    """Where a tensor's bytes start."""

    path: Path
    offset: int


def read_header(path: Path) -> dict[str, tuple[Spec, Place]]:
    """Check the file at `path`, and list its tensors."""
    require_file(path)
    with path.open("rb") as file:
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
    if length < path.stat().st_size:  # beyond that, the file is simply damaged
        refuse_oversized(f"The header of {path}", length)
    try:
        with safe_open(path, framework="numpy") as opened:  # "pt" would reserve the file's size
            entries = {name: opened.get_slice(name) for name in opened.offset_keys()}
    except SafetensorError as error:
        raise NVFP4Error(
            f"{path} is truncated or is not a safetensors file ({error}). Fetch it again."
        ) from None
    tensors, offset = {}, _LENGTH_BYTES + length
    for name, entry in entries.items():
        if entry.get_dtype() not in DTYPES:
            raise NVFP4Error(
                f"{name} in {path} has the type {entry.get_dtype()}, which this release cannot "
                "read. Use a bfloat16, float16 or float32 copy of the model."
            )
        spec = Spec(DTYPES[entry.get_dtype()], tuple(entry.get_shape()))
        if spec.nbytes == 0 and math.prod(filter(None, spec.shape)) > _LARGEST_EMPTY:
            raise NVFP4Error(f"{name} in {path} is {spec}, which no model has. Fetch it again.")
        tensors[name] = spec, Place(path, offset)
        offset += spec.nbytes  # the format allows no gaps
    return tensors


def make_header(specs: Mapping[str, Spec]) -> tuple[bytes, dict[str, int]]:
    """The start of a file for these tensors, and where each one's bytes belong."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    starts, end = {}, 0
    # Widest type first, so that every tensor is aligned.
    for name, spec in sorted(specs.items(), key=lambda item: -item[1].dtype.itemsize):
        starts[name], end = end, end + spec.nbytes
        entries[name] = {
            "dtype": _DTYPE_NAMES[spec.dtype],
            "shape": spec.shape,
            "data_offsets": (starts[name], end),
        }
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    header = len(header).to_bytes(_LENGTH_BYTES, "little") + header
    return header, {name: len(header) + start for name, start in starts.items()}
