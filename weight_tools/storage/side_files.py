"""The files that travel with a model's weights: tokenizer, chat template, licence and the like."""

import shutil
from collections.abc import Collection, Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from nvfp4_linear.checkpoint.files import CONFIG, PARAMS, read_json, read_text, require_file
from nvfp4_linear.checkpoint.modelopt import SETTINGS_FILE
from nvfp4_linear.checkpoint.shards import CONTAINERS, Container, config_file, container_in

_WEIGHT_SUFFIXES = (
    "bin ckpt distcp gguf h5 keras llamafile mlmodel msgpack nemo npz onnx onnx.data onnx_data* ot "
    "pb pt pte pth safetensors tflite"
)
_OTHER_FOLDERS = "checkpoint-* coreml metal onnx openvino original runs"

# Globs on paths within the folder, for other copies of the weights and what describes them.
OTHER_WEIGHTS = (
    *(f"*.{suffix}" for suffix in _WEIGHT_SUFFIXES.split()),
    *(f"{folder}/*" for folder in _OTHER_FOLDERS.split()),
    "*.bin.index.json",
    "*.h5.index.json",
    "*.msgpack.index.json",
    "consolidated*",
    PARAMS,
    "recipe.yaml",  # how llm-compressor quantized them
)
# Weights that are no copy: the heads of a sentence-transformers model, such as 2_Dense/.
EXTRA_WEIGHTS = "[0-9]_*/*"
# What loaders parse, and so must be sound. They read only UTF-8 without a byte-order mark.
_LOADED_JSON = (
    "*_config.json",
    "[0-9]_*/config.json",
    "added_tokens.json",
    "chat_template.json",
    CONFIG,
    "config_sentence_transformers.json",
    "modules.json",
    "special_tokens_map.json",
    "tekken.json",
    "tokenizer.json",
    "vocab.json",
)
_LOADED_TEXT = "chat_template.jinja", "additional_chat_templates/*.jinja", "merges.txt", "vocab.txt"
# All that loaders take for a part of the model, if they find it in its folder.
_LOADED = (
    *(name for name in _LOADED_JSON if "*" not in name),
    *_LOADED_TEXT,
    *(f"{kind}_config.json" for kind in ("adapter", "generation", "*processor", "tokenizer")),
    *("additional_chat_templates", "tokenizer.model*", "*.model", "*.tiktoken", "*.spm"),
    "*.safetensors",
    *(name for container in CONTAINERS for name in container),
    PARAMS,
    SETTINGS_FILE,
)
# What a model may need. Anything else, such as a picture, may be a Git LFS pointer.
_NEEDED = ("tokenizer*", "merges.txt", "vocab.*", "*.json", "*.model", "*.tiktoken", EXTRA_WEIGHTS)


class SideFiles(NamedTuple):
    """Paths within a model folder. Its config, its own weights and hidden files are in neither."""

    wanted: list[str]
    unwanted: list[str]


def find_side_files(
    folder: Path, shards: Collection[Path], container: Container | None = None
) -> SideFiles:
    found = SideFiles([], [])
    container = container or container_in(folder)
    own = CONFIG, config_file(folder, container).name, SETTINGS_FILE, *(container or ())
    for path in _walk(folder):
        name = path.relative_to(folder).as_posix()
        if name in own or path in shards:
            continue
        is_copy = _matches(name, OTHER_WEIGHTS)
        if path.is_dir() or (is_copy and not fnmatchcase(name, EXTRA_WEIGHTS)):
            found.unwanted.append(name)
            continue
        if _is_among(name, _LOADED_JSON):
            read_json(path)
        elif _is_among(name, _LOADED_TEXT):
            read_text(path)
        elif _matches(name, _NEEDED) or not path.is_file():
            require_file(path)
        found.wanted.append(name)
    return found


def copy_files(names: Iterable[str], source: Path, target: Path) -> None:
    """Copy contents, not links or permissions: the hub's cache is read-only links."""
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        if _is_among(name, _LOADED_JSON + _LOADED_TEXT):
            (target / name).write_text(read_text(source / name), "utf-8", "surrogatepass")
        else:
            shutil.copyfile(source / name, target / name)


def is_loaded(name: str) -> bool:
    """Whether loaders would take this path within a model's folder for a part of the model."""
    return _is_among(name, _LOADED)


def _matches(name: str, globs: Iterable[str]) -> bool:
    return any(fnmatchcase(name, glob) for glob in globs)


def _is_among(name: str, globs: Iterable[str]) -> bool:
    """Here a * does not reach into folders."""
    return _matches(name, (glob for glob in globs if glob.count("/") == name.count("/")))


def _walk(folder: Path) -> Iterator[Path]:
    """Every visible file, and every link to a folder, which is not followed."""
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name == "__pycache__":
            continue
        if path.is_dir() and not path.is_symlink():
            yield from _walk(path)
        else:
            yield path
