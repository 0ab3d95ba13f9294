"""The JSON files of a model folder."""

import json
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from nvfp4_linear.errors import NVFP4Error
from weight_tools.folder.presence import require_file

CONFIG = "config.json"
MAX_JSON_BYTES = 10**8  # safetensors' own limit on a header; at 100 bytes a tensor, a million
MAX_JSON_DEPTH = 64

_REMEDY = "No model needs that: fetch it again, from a source that you trust."


def read_json(path: Path) -> dict[str, Any]:
    """The object in `path`, which may start with a byte-order mark."""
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
            f"{what} takes {decimal(size)}, above the limit of {decimal(MAX_JSON_BYTES)} on JSON. "
            + _REMEDY
        )


def _depth(content: object) -> int:
    depth, level = 0, [content]
    while containers := [value for value in level if isinstance(value, dict | list)]:
        depth += 1
        level = [v for c in containers for v in (c.values() if isinstance(c, dict) else c)]
    return depth
