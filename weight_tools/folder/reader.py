"""Read a model folder, a tensor at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nvfp4_linear.errors import NVFP4Error
from weight_tools.folder.header import Place, Spec, read_header
from weight_tools.folder.json_file import CONFIG, read_json
from weight_tools.folder.shards import INDEX, find_shards, read_index

PIECE_BYTES = 1 << 24


def read_config(folder: Path) -> dict[str, Any]:
    if not (folder / CONFIG).is_file():
        gguf = min(folder.glob("*.gguf"), default=None)
        found = f"holds {gguf.name}, which cannot be read, and" if gguf else "has"
        raise NVFP4Error(
            f"{folder} {found} no {CONFIG}. Give a model in the Hugging Face layout: {CONFIG} "
            "beside safetensors weights."
        )
    return read_json(folder / CONFIG)


class Reader:
    """A folder's tensors. Opening it checks every file's structure, and reads no values."""

    def __init__(self, folder: Path) -> None:
        index = read_index(folder)
        self.shards = find_shards(folder, index)
        self.specs: dict[str, Spec] = {}
        self._places: dict[str, Place] = {}
        for shard in self.shards:
            for name, (spec, place) in read_header(shard).items():
                if index and index.get(name) != shard.name:
                    raise _disagreement(f"{shard} holds {name}, but {INDEX} does not put it there")
                self.specs[name], self._places[name] = spec, place
        if index and (absent := index.keys() - self.specs.keys()):
            name = min(absent)
            raise _disagreement(f"{folder / index[name]} lacks {name}, which {INDEX} puts there")

    def read(self, name: str) -> Tensor:
        spec = self.specs[name]
        return self._read(name, 0, spec.nbytes).view(spec.shape)

    def read_pieces(self, name: str) -> Iterator[Tensor]:
        """The flattened tensor in short runs, for work that never needs all of it."""
        size = self.specs[name].nbytes
        for start in range(0, size, PIECE_BYTES):
            yield self._read(name, start, min(PIECE_BYTES, size - start))

    def _read(self, name: str, start: int, size: int) -> Tensor:
        dtype, place = self.specs[name].dtype, self._places[name]
        values = torch.empty(size // dtype.itemsize, dtype=dtype, device="cpu")
        with place.path.open("rb") as file:
            file.seek(place.offset + start)
            if file.readinto(values.view(torch.uint8).numpy().data) != size:
                raise NVFP4Error(
                    f"{place.path} now ends inside {name}: it changed while it was read. "
                    "Run again once nothing is writing to it."
                )
        return values


def _disagreement(fact: str) -> NVFP4Error:
    return NVFP4Error(f"{fact}. The files may come from different revisions: fetch them again.")
