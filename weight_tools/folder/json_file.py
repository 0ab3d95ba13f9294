"""The JSON files of a model folder."""

import json
from pathlib import Path
from typing import Any

from nvfp4_linear.errors import NVFP4Error
from weight_tools.folder.lfs import refuse_lfs_pointer

CONFIG = "config.json"


def read_json(path: Path) -> dict[str, Any]:
    """The object in `path`, which may start with a byte-order mark."""
    refuse_lfs_pointer(path)
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise NVFP4Error(
            f"{path} is not valid JSON: {error}. Correct it, or fetch it again."
        ) from None
    if not isinstance(content, dict):
        raise NVFP4Error(
            f"{path} holds a {type(content).__name__}; expected a JSON object. Fetch it again."
        )
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="ascii")
