"""From the MODEL that a user gives, a folder or a hub name, to files on this machine."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from huggingface_hub import get_safetensors_metadata, hf_hub_download, snapshot_download
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

from nvfp4_linear.checkpoint.headers import Spec
from nvfp4_linear.errors import NVFP4Error
from weight_tools.storage.files import CONFIG, PARAMS
from weight_tools.storage.reader import Listing, Reader
from weight_tools.storage.shards import CONTAINERS, GGUF_REMEDY, SAFETENSORS, read_index
from weight_tools.storage.side_files import EXTRA_WEIGHTS, OTHER_WEIGHTS

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class Source:
    """A model whose small files are here. A hub model's weights wait for `reader`."""

    name: str  # the last part of MODEL
    folder: Path
    hub_name: str | None = None

    @classmethod
    def find(cls, model: str) -> Self:
        """An existing folder wins over a hub name."""
        path = Path(model)
        if os.path.isdir(model):  # noqa: PTH112  (Path.is_dir raises on an overlong name)
            return cls(Path(os.path.normpath(path.absolute())).name, path)
        if path.suffix.lower() == ".gguf" and os.path.lexists(model):
            raise NVFP4Error(f"{model} is a GGUF file. {GGUF_REMEDY}")
        if os.path.isfile(model):  # noqa: PTH113
            raise NVFP4Error(
                f"{model} is a file; expected a folder with config.json and the weights. "
                "Give that folder, or a hub name."
            )
        if not _HUB_NAME.fullmatch(model):
            raise NVFP4Error(
                f"There is no folder {model!r}, and it is not a hub name such as Qwen/Qwen3-8B. "
                "Check the spelling."
            )
        large = [pattern for pattern in OTHER_WEIGHTS if pattern != PARAMS]
        folder = _download(model, revision=_revision(model), ignore_patterns=large)
        source = cls(path.name, folder, model)
        has_both = (folder / CONFIG).exists() and (folder / PARAMS).exists()
        if has_both and not SAFETENSORS.is_in(folder):
            source.reader()  # only the weights tell which of the two describes them
        return source

    def reader(self) -> Reader:
        """Open the weights, fetching one copy of them if they are on the hub."""
        for container in CONTAINERS if self.hub_name else ():
            if not (self.folder / container.index_file).exists():
                self._fetch(container)
            if index := read_index(self.folder / container.index_file):
                self._fetch(sorted(set(index.values())))
            if container.is_in(self.folder):
                break
        return Reader(self.folder)

    def listing(self) -> Listing:
        """The tensors' names and shapes, without a download if the hub will give them alone."""
        if self.hub_name:
            with suppress(Exception):  # `reader` then fetches the files, or explains why it cannot
                files = get_safetensors_metadata(
                    self.hub_name, revision=self._commit
                ).files_metadata
                tensors = {name: t for file in files.values() for name, t in file.tensors.items()}
                specs = {n: Spec.parse(n, t.dtype, t.shape) for n, t in tensors.items()}
                return Listing(self.folder, specs, [self.folder / name for name in files])
        return self.reader()

    @property
    def _commit(self) -> str:
        return self.folder.name  # the cache names a snapshot after its commit

    def _fetch(self, files: Iterable[str]) -> None:
        _download(str(self.hub_name), revision=self._commit, allow_patterns=[*files, EXTRA_WEIGHTS])


def _revision(hub_name: str) -> str:
    """The commit that serves config.json, which is the one that transformers would load.

    A mirror may give `main` as a newer commit, whose files it does not hold.
    """
    with suppress(Exception):  # the download then fails alike, and explains why
        return Path(hf_hub_download(hub_name, "config.json")).parent.name
    return "main"


def _download(hub_name: str, **selection: Any) -> Path:
    try:
        return Path(snapshot_download(hub_name, **selection))
    except GatedRepoError:
        raise NVFP4Error(
            f"{hub_name} is gated. Accept its terms on the hub, then run `hf auth login`."
        ) from None
    except RepositoryNotFoundError:
        raise NVFP4Error(
            f"{hub_name} is neither a folder here nor a model on the hub. Check the spelling; "
            "for a private model, run `hf auth login`."
        ) from None
    except Exception as error:  # the hub's client has changed its HTTP library, and its errors
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")
        raise NVFP4Error(
            f"{hub_name} is not a folder here, and downloading it failed: {cause}. Check the "
            "name, the network and the space in the hub's cache."
        ) from None
