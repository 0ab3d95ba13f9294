"""A model folder in the stored format, as `save` writes it and `load` reads it."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from nvfp4_linear.checkpoint.config import QUANT_METHOD, CheckpointConfig
from nvfp4_linear.checkpoint.files import CONFIG, read_json, write_json
from nvfp4_linear.checkpoint.headers import Spec, read_specs
from nvfp4_linear.checkpoint.layer import REMEDY
from nvfp4_linear.checkpoint.shards import SAFETENSORS, find_shards, read_index
from nvfp4_linear.errors import NVFP4Error

WEIGHTS, INDEX = SAFETENSORS
# Tensors that state_dict() leaves out. Engines would take a *.safetensors for more weights.
UNLISTED = "non_persistent.tensors"
_WRITER = "nvfp4_tl.writer"  # a note in the weights' header
_MAPPED_BYTES = 2**22  # an open file's pages count as memory, so it is closed after this many


class Tensors:
    """Those of some safetensors files. Each that is read has memory of its own."""

    def __init__(self, paths: list[Path]) -> None:
        self.specs: dict[str, Spec] = {}
        self.notes: dict[str, str] = {}
        self._paths: dict[str, Path] = {}
        for path in paths:
            specs = read_specs(path)
            if twice := specs.keys() & self.specs.keys():
                raise NVFP4Error(f"{path} holds a second {min(twice)}. {REMEDY}")
            self.specs |= specs
            self._paths |= dict.fromkeys(specs, path)
            with safe_open(path, framework="numpy") as file:
                self.notes |= file.metadata() or {}
        self._open: dict[Path, safe_open] = {}
        self._mapped = 0

    def read(self, name: str) -> Tensor:
        if (path := self._paths[name]) not in self._open:
            self._open[path] = safe_open(path, framework="pt")
        tensor = self._open[path].get_tensor(name).clone()
        self._mapped += tensor.nbytes
        if self._mapped > _MAPPED_BYTES:
            self._open, self._mapped = {}, 0
        return tensor


def read_folder(folder: Path) -> tuple[CheckpointConfig, Tensors, Tensors]:
    """Its config, its state dict, and the tensors beside that."""
    if not (folder / CONFIG).exists():
        raise NVFP4Error(f"{folder / CONFIG} is missing. Give a model's folder.")
    if not _is_ours(config := read_json(folder / CONFIG)):
        raise NVFP4Error(
            f"{folder / CONFIG} has no quantization_config with the quant_method {QUANT_METHOD}. "
            "Give a folder made by `save`, `weight_tools quantize` or `weight_tools convert`."
        )
    settings = CheckpointConfig.from_json(config["quantization_config"])
    shards = find_shards(folder, SAFETENSORS, read_index(folder / INDEX))
    unlisted = [folder / UNLISTED] if (folder / UNLISTED).exists() else []
    return settings, Tensors(shards), Tensors(unlisted)


def check_writable(folder: Path) -> None:
    """Only what `write_folder` wrote is ever replaced."""
    if folder.exists() and not folder.is_dir():
        raise NVFP4Error(f"{folder} is a file; give a folder.")
    has_model = any((folder / name).exists() for name in (CONFIG, WEIGHTS, INDEX))
    if has_model and not _was_saved(folder / WEIGHTS):
        raise NVFP4Error(f"{folder} holds another model, which would be lost. Give a new folder.")


def write_folder(
    folder: Path,
    config: Mapping[str, Any],
    state: dict[str, Tensor],
    unlisted: dict[str, Tensor],
    notes: dict[str, str],
) -> None:
    """Nothing that is there is touched until all of it is written."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as scratch:
        draft = Path(scratch)
        write_json(draft / CONFIG, dict(config))
        save_file(state, draft / WEIGHTS, {"format": "pt", _WRITER: "save"} | notes)
        if unlisted:
            save_file(unlisted, draft / UNLISTED)
        mode = (draft / CONFIG).stat().st_mode  # safetensors lets only the owner read its files
        (folder / UNLISTED).unlink(missing_ok=True)
        for file in sorted(draft.iterdir()):
            file.chmod(mode)
            file.replace(folder / file.name)


def _was_saved(weights: Path) -> bool:
    try:
        return _WRITER in Tensors([weights]).notes
    except NVFP4Error:
        return False


def _is_ours(config: Mapping[str, Any]) -> bool:
    section = config.get("quantization_config")
    return isinstance(section, dict) and section.get("quant_method") == QUANT_METHOD
