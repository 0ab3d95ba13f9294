"""From the MODEL that a user gives, a folder or a hub name, to files on this machine."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

from nvfp4_linear.errors import NVFP4Error
from weight_tools.folder.shards import read_index, shard_names
from weight_tools.folder.side_files import EXTRA_WEIGHTS, OTHER_WEIGHTS

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class Source:
    """A model whose small files are here. A hub model's weights wait for `fetch_weights`."""

    name: str  # the last part of MODEL
    folder: Path
    hub_name: str | None = None

    @classmethod
    def find(cls, model: str) -> Self:
        """An existing folder wins over a hub name."""
        path = Path(model)
        if model and path.is_dir():
            return cls(Path(os.path.normpath(path.absolute())).name, path)
        if path.is_file():
            raise NVFP4Error(
                f"{model} is a file; expected a folder with config.json and safetensors weights. "
                "Give that folder, or a hub name."
            )
        if not _HUB_NAME.fullmatch(model):
            raise NVFP4Error(
                f"There is no folder {model!r}, and it is not a hub name such as Qwen/Qwen3-8B. "
                "Check the spelling."
            )
        return cls(path.name, _download(model, ignore_patterns=list(OTHER_WEIGHTS)), model)

    def fetch_weights(self) -> None:
        if self.hub_name is not None:
            files = [*shard_names(read_index(self.folder)), EXTRA_WEIGHTS]
            commit = self.folder.name  # the cache names a snapshot after its commit
            _download(self.hub_name, revision=commit, allow_patterns=files)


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
