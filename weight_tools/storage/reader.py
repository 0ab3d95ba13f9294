"""Read a model folder, a tensor at a time."""

import math
import os
import zlib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nvfp4_linear.checkpoint.files import CONFIG, PARAMS, read_json
from nvfp4_linear.checkpoint.headers import Spec
from nvfp4_linear.checkpoint.shards import (
    PYTORCH,
    Container,
    config_file,
    find_container,
    find_shards,
    read_index,
)
from nvfp4_linear.errors import NVFP4Error
from weight_tools.storage.header import Place, read_header
from weight_tools.storage.journal import TransientError
from weight_tools.storage.limits import refuse_absurd_counts
from weight_tools.storage.pickles import Pickles
from weight_tools.storage.side_files import is_loaded
from weight_tools.storage.stamps import Stamps, changed

PIECE_BYTES = 1 << 24
_SAMPLE_ELEMENTS = 256


def read_config(path: Path) -> dict[str, Any]:
    """`path` is a folder's `config_file`."""
    if not os.path.lexists(path):
        gguf = min(path.parent.glob("*.gguf"), default=None)
        found = f"holds {gguf.name}, but GGUF cannot be read, and" if gguf else "has"
        raise NVFP4Error(
            f"{path.parent} {found} no {CONFIG}. Give a model in the Hugging Face layout: {CONFIG} "
            "beside safetensors or .bin weights; or in Mistral's."
        )
    refuse_absurd_counts(path, config := read_json(path))
    return config


class Listing:
    """A model's tensors, without their values."""

    def __init__(
        self, folder: Path, specs: dict[str, Spec], shards: dict[Path, int], container: Container
    ) -> None:
        self.folder, self.specs, self.container = folder, specs, container
        self.shards = shards  # with their sizes; they need not be on this machine
        self.tied: set[str] = set()  # second names of a tensor, which only a .bin file has

    @property
    def is_mistral(self) -> bool:
        return config_file(self.folder, self.container).name == PARAMS

    @property
    def nbytes(self) -> int:
        return sum(self.shards.values())


class Reader(Listing):
    """A folder's tensors. Opening it checks every file's structure, and reads no values."""

    def __init__(self, folder: Path) -> None:
        container = find_container(folder)
        index = read_index(folder / container.index_file)
        shards = find_shards(folder, container, index)
        super().__init__(folder, {}, {path: path.stat().st_size for path in shards}, container)
        loaded = (path for path in folder.iterdir() if is_loaded(path.name))
        self.stamps = Stamps({*loaded, *shards})
        self._pickles = Pickles() if container == PYTORCH else None
        self._places: dict[str, Place] = {}
        headers = {shard.name: self._list(shard) for shard in shards}
        check_index(folder / container.index_file, index, headers)
        for header in headers.values():
            for name, (spec, place) in header.items():
                self.specs[name], self._places[name] = spec, place

    def read(self, name: str, index: int | None = None) -> Tensor:
        """The tensor `name`, or only `tensor[index]`."""
        shape = self.specs[name].shape if index is None else self.specs[name].shape[1:]
        count = math.prod(shape)
        return self._read(name, (index or 0) * count, count).view(shape)

    def read_pieces(self, name: str) -> Iterator[Tensor]:
        """The flattened tensor in short runs, for work that never needs all of it."""
        dtype, shape = self.specs[name]
        count, step = math.prod(shape), PIECE_BYTES // dtype.itemsize
        for start in range(0, count, step):
            yield self._read(name, start, min(step, count - start))

    def sample(self) -> int:
        """A checksum of the start of every tensor."""
        checksum = 0
        for name, spec in self.specs.items():
            if count := min(spec.numel, _SAMPLE_ELEMENTS):
                values = self._read(name, 0, count)
                checksum = zlib.crc32(values.view(torch.uint8).numpy().data, checksum)
        return checksum

    def _list(self, shard: Path) -> dict[str, tuple[Spec, Place]]:
        if self._pickles is None:
            return read_header(shard)
        self.tied |= self._pickles.tied(shard)
        return {name: (spec, Place(shard, 0)) for name, spec in self._pickles.specs(shard).items()}

    def _read(self, name: str, start: int, count: int) -> Tensor:
        """`count` elements of the flattened tensor."""
        dtype, (path, offset) = self.specs[name].dtype, self._places[name]
        with self.stamps.reading(path):
            if self._pickles is not None:
                try:
                    return self._pickles.read(path, name, lambda t: t.reshape(-1)[start:][:count])
                except NVFP4Error as error:  # the file loaded before
                    raise TransientError(str(error)) from None
            values = torch.empty(count, dtype=dtype, device="cpu")
            with path.open("rb") as file:
                file.seek(offset + start * dtype.itemsize)
                if file.readinto(values.view(torch.uint8).numpy().data) != values.nbytes:
                    raise changed(path)
            return values


def check_index(
    path: Path, index: Mapping[str, str] | None, headers: Mapping[str, Collection[str]]
) -> None:
    """That the `index` at `path`, if there is one, agrees with each shard's tensors."""
    if index is None:
        return
    for shard, names in headers.items():
        if stray := [name for name in names if index.get(name) != shard]:
            raise _disagreement(
                f"{path.parent / shard} holds {stray[0]}, but {path.name} does not put it there"
            )
    if absent := [name for name, shard in index.items() if name not in headers[shard]]:
        name = min(absent)
        raise _disagreement(
            f"{path.parent / index[name]} lacks {name}, which {path.name} puts there"
        )


def _disagreement(fact: str) -> NVFP4Error:
    return NVFP4Error(f"{fact}. The files may come from different revisions: fetch them again.")


def check_values(name: str, spec: Spec, values: Tensor) -> Tensor:
    """Give `values` back, unless they are damaged. Masks and clipping limits may be infinite."""
    if not values.is_floating_point() or values.numel() == 0:
        return values
    wide = values.float() if values.itemsize == 1 else values
    is_weight = name.endswith(("weight", ".bias")) or len(spec.shape) > 1
    for extreme in wide.aminmax():  # NaN spreads to both
        if extreme.isnan() or (is_weight and extreme.isinf()):
            raise NVFP4Error(
                f"{name} holds {extreme.item()}; expected finite weights. "
                "The model is damaged: fetch or export it again."
            )
    return values


def checked_pieces(reader: Reader, name: str) -> Iterator[Tensor]:
    return (check_values(name, reader.specs[name], piece) for piece in reader.read_pieces(name))
