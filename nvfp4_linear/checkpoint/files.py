"""The small files of a model folder: that they are really there, their text and their JSON."""

import json
from gzip import GzipFile
from io import BufferedReader, TextIOWrapper
from pathlib import Path
from typing import Any, TextIO

from rich.filesize import decimal

from nvfp4_linear.errors import NVFP4Error

CONFIG, PARAMS = "config.json", "params.json"  # the second is Mistral's
MAX_JSON_BYTES = 10**8  # safetensors' own limit on a header; at 100 bytes a tensor, a million
MAX_JSON_DEPTH = 64

_REMEDY = "No model needs that: fetch it again, from a source that you trust."
LFS_SIGNATURE = b"version https://git-lfs"


def as_text(file: BufferedReader | GzipFile) -> TextIO:
    """In UTF-8, UTF-16 or UTF-32, as `json.loads` would decode it."""
    return TextIOWrapper(file, json.detect_encoding(file.peek(4)), "surrogatepass")


def read_text(path: Path) -> str:
    """With Unix line ends. A lone carriage return stays, since it may be a token."""
    require_file(path)
    refuse_oversized(str(path), path.stat().st_size)
    data = path.read_bytes()
    try:
        return data.decode(json.detect_encoding(data), "surrogatepass").replace("\r\n", "\n")
    except UnicodeError as error:
        raise NVFP4Error(f"{path} is not Unicode text: {error}. Save it as UTF-8.") from None


def read_json(path: Path) -> dict[str, Any]:
    """The object in `path`."""
    require_file(path)
    refuse_oversized(str(path), path.stat().st_size)
    too_deep = NVFP4Error(f"{path} nests deeper than the limit of {MAX_JSON_DEPTH}. {_REMEDY}")
    try:
        content = json.loads(path.read_bytes())
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise NVFP4Error(
            f"{path} is not valid JSON: {error}. Correct it, or fetch it again."
        ) from None
    if not isinstance(content, dict):
        raise NVFP4Error(
            f"{path} holds a {type(content).__name__}; expected a JSON object. Fetch it again."
        )
    if _depth(content) > MAX_JSON_DEPTH:
        raise too_deep
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="ascii")


def refuse_oversized(what: str, size: int) -> None:
    if size > MAX_JSON_BYTES:
        raise NVFP4Error(
            f"{what} takes {decimal(size)}, above the limit of {decimal(MAX_JSON_BYTES)} on text. "
            + _REMEDY
        )


def _depth(content: object) -> int:
    depth, level = 0, [content]
    while containers := [value for value in level if isinstance(value, dict | list)]:
        depth += 1
        level = [v for c in containers for v in (c.values() if isinstance(c, dict) else c)]
    return depth


def require_file(path: Path) -> None:
    if not path.is_file():  # and opening a named pipe would wait for ever
        found = "a broken link" if path.is_symlink() and not path.exists() else "not a file"
        raise NVFP4Error(
            f"{path} is {found}. Fetch it again; to copy a folder of links, such as the hub's "
            "cache, use `cp -rL`."
        )
    try:
        with path.open("rb") as file:
            start = file.read(len(LFS_SIGNATURE))
    except OSError as error:
        raise NVFP4Error(
            f"{path} cannot be read: {error.strerror}. Check its permissions and its disk."
        ) from None
    if start == LFS_SIGNATURE:
        raise NVFP4Error(
            f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its "
            "folder, or give the model's hub name."
        )
