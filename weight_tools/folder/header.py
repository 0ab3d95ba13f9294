"""Where each tensor lies in a safetensors file.

    | header length, 8 bytes | JSON header | tensor | tensor | ...

The safetensors library judges whether a file is sound. We move the bytes ourselves, because it
maps a whole file to read it and wants every tensor in memory to write one.
"""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from nvfp4_linear.errors import NVFP4Error
from weight_tools.folder.lfs import refuse_lfs_pointer

_LENGTH_BYTES = 8
_DTYPES = {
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
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


class Spec(NamedTuple):
    """A tensor without its values."""

    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Place(NamedTuple):
    """Where a tensor's bytes start."""

    path: Path
    offset: int


def read_header(path: Path) -> dict[str, tuple[Spec, Place]]:
    """Check the file at `path`, and list its tensors."""
    refuse_lfs_pointer(path)
    try:
        with safe_open(path, framework="numpy"):  # for torch it would reserve the file's size
            pass
    except SafetensorError as error:
        raise NVFP4Error(
            f"{path} is truncated or is not a safetensors file ({error}). Fetch it again."
        ) from None
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(_LENGTH_BYTES), "little")))
        data_start = file.tell()
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        if entry["dtype"] not in _DTYPES:
            raise NVFP4Error(
                f"{name} in {path} has the type {entry['dtype']}, which this release cannot read. "
                "Use a bfloat16, float16 or float32 copy of the model."
            )
        spec = Spec(_DTYPES[entry["dtype"]], tuple(entry["shape"]))
        tensors[name] = spec, Place(path, data_start + entry["data_offsets"][0])
    return tensors


def write_header(path: Path, specs: Mapping[str, Spec]) -> dict[str, Place]:
    """Start a file for these tensors, and say where each one's bytes belong."""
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
    data_start = path.write_bytes(len(header).to_bytes(_LENGTH_BYTES, "little") + header)
    return {name: Place(path, data_start + start) for name, start in starts.items()}
