"""What a checkpoint's safetensors headers say, read once for all ranks."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from huggingface_hub import try_to_load_from_cache
from safetensors import SafetensorError, safe_open
from vllm.transformers_utils.config import get_safetensors_params_metadata

from nvfp4_linear.checkpoint.headers import DTYPES, Spec
from nvfp4_tl.vllm import logger

_INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class Headers:
    """`tensors` is empty if the weights are in another file format, or cannot be read."""

    tensors: dict[str, Spec] = field(default_factory=dict)
    damage: str | None = None  # a refusal, unless the files go unread, as with dummy weights

    @classmethod
    def read(cls, model: str, revision: str | None) -> Self:
        """`model` is a folder or a hub name."""
        if not Path(model).is_dir():
            return cls(_hub_tensors(model, revision), _cached_damage(model, revision))
        if damage := damage_in(Path(model)):
            return cls(damage=damage)
        tensors = {}
        for path in _weight_files(Path(model)):
            with safe_open(path, framework="numpy") as file:
                for name in file.offset_keys():
                    view = file.get_slice(name)
                    tensors[name] = Spec(DTYPES[view.get_dtype()], tuple(view.get_shape()))
        return cls(tensors)


def damage_in(folder: Path) -> str | None:
    """What is wrong with the first weight file that cannot be read, if there is one."""
    return next(filter(None, map(_damage, _weight_files(folder))), None)


def _weight_files(folder: Path) -> list[Path]:
    """The files that vLLM will read: those in the index, or else all."""
    try:
        names = json.loads((folder / _INDEX).read_bytes())["weight_map"].values()
        return sorted({folder / name for name in names})
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return sorted(folder.glob("*.safetensors"))  # a broken index is for vLLM to report


def _damage(path: Path) -> str | None:
    try:
        with safe_open(path, framework="numpy"):
            return None
    except SafetensorError as error:
        return f"{path} is truncated or is not a safetensors file ({error}). Fetch it again."
    except OSError as error:
        return f"{path} cannot be read ({error}). Fetch it again, or check its permissions."


def _hub_tensors(model: str, revision: str | None) -> dict[str, Spec]:
    try:
        found = get_safetensors_params_metadata(model, revision=revision)
    except Exception:  # for vLLM's loader to report, if it comes to read the files
        logger.debug("The safetensors headers of %s cannot be read", model, exc_info=True)
        return {}
    entries = ((name, entry) for name, entry in found.items() if name != "__metadata__")
    return {name: Spec(DTYPES[entry["dtype"]], tuple(entry["shape"])) for name, entry in entries}


def _cached_damage(model: str, revision: str | None) -> str | None:
    """Of the files that are in the hub's cache already. vLLM fetches the others."""
    try:
        config = try_to_load_from_cache(model, "config.json", revision=revision)
    except ValueError:  # not a hub name
        return None
    files = _weight_files(Path(config).parent) if isinstance(config, str) else []
    return next(filter(None, (_damage(path) for path in files if path.exists())), None)
