"""Write a model's weights, a tensor at a time."""

import os
import zlib
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from nvfp4_linear.checkpoint.files import write_json
from nvfp4_linear.checkpoint.headers import Spec
from nvfp4_linear.checkpoint.shards import SAFETENSORS, Container
from weight_tools.storage.header import Place, make_header
from weight_tools.storage.reader import PIECE_BYTES

SHARD_BYTES = 5 * 10**9


class Writer:
    """Lays out every file from `specs` first, so that values go straight to disk, in any order.

    Threads may write different tensors at once. What the files already hold is kept, for `adopt`.
    A `Reader` can open the folder from the start; a tensor that is not written yet reads as zeros.
    """

    def __init__(
        self, folder: Path, specs: Mapping[str, Spec], container: Container = SAFETENSORS
    ) -> None:
        self._specs = specs
        self._places: dict[str, Place] = {}
        self._written = dict.fromkeys(specs, 0)
        self.checksums = dict.fromkeys(specs, 0)
        groups = _split(specs)
        shards = [folder / name for name in _shard_names(container, len(groups))]
        for shard, group in zip(shards, groups, strict=True):
            header, offsets = make_header(group)
            shard.touch()
            os.truncate(shard, len(header) + sum(spec.nbytes for spec in group.values()))
            _write_at(Place(shard, 0), memoryview(header))
            self._places |= {name: Place(shard, offset) for name, offset in offsets.items()}
        if len(shards) > 1:
            metadata = {"total_size": sum(spec.nbytes for spec in specs.values())}
            weight_map = {name: place.path.name for name, place in sorted(self._places.items())}
            index = {"metadata": metadata, "weight_map": weight_map}
            write_json(folder / container.index_file, index)

    def write(self, name: str, values: Tensor) -> None:
        """Write the tensor `name`, or its next piece."""
        spec, place, start = self._specs[name], self._places[name], self._written[name]
        if values.dtype != spec.dtype or start + values.nbytes > spec.nbytes:
            raise AssertionError(f"{name} does not fit its place in the file: {spec}")
        data = values.cpu().contiguous().view(-1).view(torch.uint8).numpy().data
        _write_at(Place(place.path, place.offset + start), data)
        self._written[name] += values.nbytes
        self.checksums[name] = zlib.crc32(data, self.checksums[name])

    def adopt(self, checksums: Mapping[str, int]) -> bool:
        """Take these tensors as written by an earlier run, if every one of them is intact."""
        if any(self._checksum_on_disk(name) != value for name, value in checksums.items()):
            return False
        self._written |= {name: self._specs[name].nbytes for name in checksums}
        return True

    def finish(self) -> None:
        """Check that no tensor was left out."""
        for name, spec in self._specs.items():
            if self._written[name] != spec.nbytes:
                raise AssertionError(f"{name} was planned but not written in full")

    def _checksum_on_disk(self, name: str) -> int:
        checksum, size, place = 0, self._specs[name].nbytes, self._places[name]
        with place.path.open("rb") as file:
            file.seek(place.offset)
            for start in range(0, size, PIECE_BYTES):
                checksum = zlib.crc32(file.read(min(PIECE_BYTES, size - start)), checksum)
        return checksum


def files_size(specs: Mapping[str, Spec]) -> int:
    """The bytes of the weight files that a Writer would write."""
    headers = sum(len(make_header(group)[0]) for group in _split(specs))
    return headers + sum(spec.nbytes for spec in specs.values())


def _write_at(place: Place, data: memoryview) -> None:
    with place.path.open("r+b") as file:
        file.seek(place.offset)
        file.write(data)
        if hasattr(os, "posix_fadvise") and data.nbytes >= 1 << 20:
            # Starts the disk on it now, while we work, rather than at the final flush.
            os.posix_fadvise(file.fileno(), place.offset, data.nbytes, os.POSIX_FADV_DONTNEED)


def _split(specs: Mapping[str, Spec]) -> list[dict[str, Spec]]:
    """Runs of tensors of about SHARD_BYTES. A layer's tensors stay in one file."""
    groups: list[dict[str, Spec]] = [{}]
    size, previous_layer = 0, None
    for name, spec in sorted(specs.items()):
        layer = name.rpartition(".")[0]
        if size >= SHARD_BYTES and layer != previous_layer:
            groups.append({})
            size = 0
        groups[-1][name] = spec
        size, previous_layer = size + spec.nbytes, layer
    return groups


def _shard_names(container: Container, count: int) -> list[str]:
    if count == 1:
        return [container.single_file]
    stem = container.single_file.removesuffix(".safetensors")
    return [f"{stem}-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]
