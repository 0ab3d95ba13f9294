"""What a folder's config says of its precision, and that config for another precision."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from nvfp4_linear.checkpoint.base import Description
from nvfp4_linear.checkpoint.files import read_json
from nvfp4_linear.checkpoint.formats import describe
from nvfp4_linear.checkpoint.modelopt import SETTINGS_FILE
from nvfp4_linear.checkpoint.settings import setting
from nvfp4_linear.errors import NVFP4Error

_QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization")
_DTYPE_KEYS = ("dtype", "torch_dtype")
_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def quantization_settings(folder: Path, config: Mapping[str, Any]) -> Any:
    """How the model says that it is quantized, or None. As in vLLM, config.json comes first."""
    return setting(config, *_QUANTIZATION_KEYS) or _settings_file(folder)


def describe_folder(folder: Path, config: Mapping[str, Any]) -> Description:
    settings = quantization_settings(folder, config)
    try:
        return describe(settings, lambda: _settings_file(folder))
    except NVFP4Error as error:  # it starts with the name of the file
        raise NVFP4Error(f"{folder}/{error}") from None


def _settings_file(folder: Path) -> dict[str, Any] | None:
    if os.path.lexists(folder / SETTINGS_FILE):
        return {"quantization": {}} | read_json(folder / SETTINGS_FILE)
    return None


def model_dtype(config: Mapping[str, Any]) -> torch.dtype | None:
    return _DTYPES.get(str(setting(config, *_DTYPE_KEYS)))


def unquantized(config: Mapping[str, Any]) -> dict[str, Any]:
    """`config` without its quantization settings."""
    kept = {key: value for key, value in config.items() if key not in _QUANTIZATION_KEYS}
    if isinstance(text := kept.get("text_config"), dict):
        kept["text_config"] = unquantized(text)
    return kept


def in_bfloat16(config: Mapping[str, Any]) -> dict[str, Any]:
    """`config` with the type changed in every section that names one."""
    changed = {k: in_bfloat16(v) if isinstance(v, dict) else v for k, v in config.items()}
    return changed | {key: "bfloat16" for key in _DTYPE_KEYS if str(config.get(key)) in _DTYPES}
