"""Which files of a model folder hold its weights."""

import os
from pathlib import Path
from typing import NamedTuple

from nvfp4_linear.checkpoint.files import CONFIG, PARAMS, read_json
from nvfp4_linear.errors import NVFP4Error


class Container(NamedTuple):
    """The file names of one way to save weights."""

    single_file: str
    index_file: str

    def is_in(self, folder: Path) -> bool:
        return any(os.path.lexists(folder / name) for name in self)


SAFETENSORS = Container("model.safetensors", "model.safetensors.index.json")
PYTORCH = Container("pytorch_model.bin", "pytorch_model.bin.index.json")
CONSOLIDATED = Container("consolidated.safetensors", "consolidated.safetensors.index.json")
CONTAINERS = SAFETENSORS, PYTORCH, CONSOLIDATED  # in order of preference

GGUF_REMEDY = "GGUF is already quantized, and cannot be read: use the original model."
_OTHER_WEIGHTS = {
    "*.safetensors": f"Fetch {SAFETENSORS.index_file} too, or give a lone file that name.",
    "pytorch_model*.bin": f"Fetch {PYTORCH.index_file} too.",
    "*.gguf": GGUF_REMEDY,
}


def container_in(folder: Path) -> Container | None:
    return next((each for each in CONTAINERS if each.is_in(folder)), None)


def config_file(folder: Path, container: Container | None = None) -> Path:
    """In Mistral's own layout, params.json describes the consolidated weights.

    `container` is that of weights which are not in the folder yet.
    """
    container = container or container_in(folder)
    is_mistral = container == CONSOLIDATED or not (container or os.path.lexists(folder / CONFIG))
    return folder / (PARAMS if is_mistral and os.path.lexists(folder / PARAMS) else CONFIG)


def find_container(folder: Path) -> Container:
    if container := container_in(folder):
        return container
    for pattern, remedy in _OTHER_WEIGHTS.items():
        if found := min(folder.glob(pattern), default=None):
            raise NVFP4Error(
                f"{folder} holds {found.name}, but no {SAFETENSORS.single_file}. {remedy}"
            )
    raise NVFP4Error(
        f"{folder} has neither {SAFETENSORS.single_file} nor {PYTORCH.single_file}, nor an index "
        "of shards. Fetch the model's weights."
    )


def read_index(path: Path) -> dict[str, str] | None:
    """The file that holds each tensor, or None if the model is not sharded."""
    if not os.path.lexists(path):
        return None
    weight_map = read_json(path).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise NVFP4Error(f"{path} has no weight_map of tensors to files. Fetch it again.")
    for tensor, file in weight_map.items():
        if not isinstance(file, str) or Path(file).name != file:
            raise NVFP4Error(
                f"{path} puts {tensor} in {file!r}; expected the name of a file in the same "
                "folder. Fetch the model again, from a source that you trust."
            )
    return weight_map


def has_weights(folder: Path) -> bool:
    """All of them."""
    if (container := container_in(folder)) is None:
        return False
    index = read_index(folder / container.index_file) or {}
    return all(os.path.lexists(folder / name) for name in set(index.values()))


def find_shards(folder: Path, container: Container, index: dict[str, str] | None) -> list[Path]:
    """The weight files, all of which exist."""
    single_file = folder / container.single_file
    shards = [folder / name for name in sorted(set(index.values()))] if index else [single_file]
    if single_file.exists() and single_file not in shards:
        raise NVFP4Error(
            f"{folder} holds both {single_file.name} and an index of other files, and loaders "
            "differ on which they take. Remove the one that is out of date."
        )
    for shard in shards:
        if not os.path.isfile(shard):  # noqa: PTH113  (Path.is_file raises on an overlong name)
            cause = f"but {container.index_file} lists it" if index else "or is a broken link"
            raise NVFP4Error(f"{shard} is missing, {cause}. Fetch it again.")
    return shards
