"""Write a model's weights, a tensor at a time."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from weight_tools.folder.header import Place, Spec, write_header
from weight_tools.folder.json_file import write_json
from weight_tools.folder.shards import INDEX, SINGLE_FILE

SHARD_BYTES = 5 * 10**9


class Writer:
    """Lays out every file from `specs` first, so that values go straight to disk, in any order."""

    def __init__(self, folder: Path, specs: Mapping[str, Spec]) -> None:
        self._folder = folder
        self._specs = specs
        self._places: dict[str, Place] = {}
        self._written = dict.fromkeys(specs, 0)
        groups = _split(specs)
        self.shards = [folder / name for name in _shard_names(len(groups))]
        for shard, group in zip(self.shards, groups, strict=True):
            self._places |= write_header(shard, group)

    def write(self, name: str, values: Tensor) -> None:
        """Write the tensor `name`, or its next piece."""
        spec, place, start = self._specs[name], self._places[name], self._written[name]
        if values.dtype != spec.dtype or start + values.nbytes > spec.nbytes:
            raise AssertionError(f"{name} does not fit its place in the file: {spec}")
        with place.path.open("r+b") as file:
            file.seek(place.offset + start)
            file.write(values.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        self._written[name] += values.nbytes

    def finish(self) -> None:
        """Check that no tensor was left out, and index the shards."""
        for name, spec in self._specs.items():
            if self._written[name] != spec.nbytes:
                raise AssertionError(f"{name} was planned but not written in full")
        if len(self.shards) > 1:
            metadata = {"total_size": sum(self._written.values())}
            weight_map = {name: place.path.name for name, place in sorted(self._places.items())}
            write_json(self._folder / INDEX, {"metadata": metadata, "weight_map": weight_map})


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


def _shard_names(count: int) -> list[str]:
    if count == 1:
        return [SINGLE_FILE]
    return [f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]
