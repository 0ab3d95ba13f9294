"""Which files of a model folder hold its weights."""

from pathlib import Path

from nvfp4_linear.errors import NVFP4Error
from weight_tools.folder.json_file import read_json

SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"

_OTHER_WEIGHTS = {
    "*.safetensors": f"Fetch {INDEX} too, or name a lone file {SINGLE_FILE}.",
    "*.gguf": "GGUF cannot be read: use the original model.",
    "*.bin": "Load the model in transformers and call save_pretrained, which writes safetensors.",
}


def read_index(folder: Path) -> dict[str, str] | None:
    """The file that holds each tensor, or None if the model is not sharded."""
    path = folder / INDEX
    if not path.exists():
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


def shard_names(index: dict[str, str] | None) -> list[str]:
    return sorted(set(index.values())) if index else [SINGLE_FILE]


def find_shards(folder: Path, index: dict[str, str] | None) -> list[Path]:
    """The weight files, all of which exist."""
    shards = [folder / name for name in shard_names(index)]
    if index and (folder / SINGLE_FILE).exists() and folder / SINGLE_FILE not in shards:
        raise NVFP4Error(
            f"{folder} holds both {SINGLE_FILE} and an index of other files, and loaders differ "
            "on which they take. Remove the one that is out of date."
        )
    for shard in shards:
        if shard.is_file():
            continue
        if index:
            raise NVFP4Error(f"{shard} is missing, but {INDEX} lists it. Fetch it again.")
        for pattern, remedy in _OTHER_WEIGHTS.items():
            if found := min(folder.glob(pattern), default=None):
                raise NVFP4Error(f"{folder} holds {found.name}, but no {SINGLE_FILE}. {remedy}")
        raise NVFP4Error(
            f"{folder} has neither {SINGLE_FILE} nor {INDEX}. Give a model with safetensors "
            "weights."
        )
    return shards
