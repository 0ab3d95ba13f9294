"""From the MODEL that a user gives, a folder or a hub name, to files on this machine."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from nvfp4_linear.checkpoint.shards import GGUF_REMEDY, config_file, has_weights
from nvfp4_linear.errors import NVFP4Error
from weight_tools.storage.hub import Repository, cached_folder
from weight_tools.storage.reader import Listing, Reader
from weight_tools.terminal import note

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class Source:
    """A model whose small files are here. A hub model's weights wait for `reader`."""

    name: str  # the last part of MODEL
    folder: Path
    repository: Repository | None = None
    hub_failure: NVFP4Error | None = None  # if so, `folder` is what the hub's cache holds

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
        try:
            repository = Repository(model)
        except NVFP4Error as failure:
            if (folder := cached_folder(model)) is None:
                raise
            return cls(path.name, folder, hub_failure=failure)
        return cls(path.name, repository.folder, repository)

    @property
    def config_file(self) -> Path:
        return config_file(self.folder, self.repository.container if self.repository else None)

    def reader(self) -> Reader:
        """Open the weights, fetching them if they are on the hub."""
        if self.repository:
            self.repository.fetch_weights()
        elif self.hub_failure:
            if not has_weights(self.folder):
                raise self.hub_failure
            cause = str(self.hub_failure).rpartition(". ")[0]  # without its remedy
            note(f"{cause}. Going on with the cached files in {self.folder}.")
        return Reader(self.folder)

    def listing(self) -> Listing:
        """The tensors' names and shapes, without a download if the hub can give them alone."""
        return (self.repository.headers() if self.repository else None) or self.reader()
