"""Where each tensor lies in a safetensors file.

    | header length, 8 bytes | JSON header | tensor | tensor | ...

The safetensors library checks and parses the header. We move the bytes ourselves, because as of 0.8
it cannot do so in little memory: `mmap` reserves the whole file and keeps each page that was read,
`pread` reads a whole tensor for every slice of it, and writing takes all tensors at once.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from nvfp4_linear.checkpoint.files import refuse_oversized, require_file
from nvfp4_linear.checkpoint.headers import DTYPES, Spec, read_specs

_LENGTH_BYTES = 8
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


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
    tensors, offset = {}, _LENGTH_BYTES + length
    for name, spec in read_specs(path).items():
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
