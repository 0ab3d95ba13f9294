"""What config.json says, wherever in it a model may say so."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from nvfp4_linear.checkpoint.modelopt import SETTINGS_FILE
from weight_tools.storage.files import read_json

_QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization")
_DTYPE_KEYS = ("dtype", "torch_dtype")
_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def setting(config: Mapping[str, Any], *keys: str) -> Any:
    """The first of these keys that has a value, for the whole model or its language model."""
    values = (section.get(key) for section in _sections(config) for key in keys)
    return next((value for value in values if value), None)


def quantization_settings(folder: Path, config: Mapping[str, Any]) -> Any:
    """How the model says that it is quantized, or None. As in vLLM, config.json comes first."""
    if settings := setting(config, *_QUANTIZATION_KEYS):
        return settings
    if os.path.lexists(folder / SETTINGS_FILE):
        return {"quantization": {}} | read_json(folder / SETTINGS_FILE)
    return None


def model_type(config: Mapping[str, Any]) -> str:
    """The language model's type."""
    return str([*_sections(config)][-1].get("model_type") or config.get("model_type"))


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


def _sections(config: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    yield config
    if isinstance(text := config.get("text_config"), dict):
        yield text
