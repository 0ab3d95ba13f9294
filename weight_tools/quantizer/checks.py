"""Sources that must not be quantized."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from nvfp4_linear.errors import NVFP4Error
from weight_tools.folder.header import Spec
from weight_tools.folder.json_file import CONFIG

_QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization")
_QUANTIZED_TENSOR = re.compile(r"(qweight|weight_packed|weight_scale\w*|proj_blocks)$")
_USE_THE_ORIGINAL = "Give the original bfloat16, float16 or float32 model."


def check_config(folder: Path, config: Mapping[str, Any]) -> None:
    """Refuse what the small files give away, before any weights are downloaded."""
    for section in (config, config.get("text_config")):
        for key in _QUANTIZATION_KEYS:
            if isinstance(section, dict) and (settings := section.get(key)):
                method = settings.get("quant_method", key) if isinstance(settings, dict) else key
                raise NVFP4Error(
                    f"{folder / CONFIG} says that the model is already quantized ({method}). "
                    + _USE_THE_ORIGINAL
                )
    if (path := folder / "hf_quant_config.json").exists():
        raise NVFP4Error(f"{path} says that the model is already quantized. {_USE_THE_ORIGINAL}")
    if (path := folder / "adapter_config.json").exists():
        raise NVFP4Error(
            f"{path} describes an adapter, which would be lost. Merge it into the weights, or "
            "quantize the base model alone."
        )


def check_specs(specs: Mapping[str, Spec]) -> None:
    """Refuse quantized tensors that the config did not own up to."""
    for name, spec in specs.items():
        is_wide_float = spec.dtype.is_floating_point and spec.dtype.itemsize > 1
        if _QUANTIZED_TENSOR.search(name) or (name.endswith(".weight") and not is_wide_float):
            raise NVFP4Error(
                f"{name} ({spec.dtype}) shows that the model is already quantized. "
                + _USE_THE_ORIGINAL
            )


def check_values(name: str, spec: Spec, values: Tensor) -> None:
    """Refuse damage in a tensor that is copied. Masks and clipping limits may be infinite."""
    if not values.is_floating_point():
        return
    values = values.float() if values.itemsize == 1 else values
    is_weight = name.endswith(("weight", ".bias")) or len(spec.shape) > 1
    damaged = ~values.isfinite() if is_weight else values.isnan()
    if damaged.any():
        raise NVFP4Error(
            f"{name} holds {values[damaged][0].item()}; expected finite weights. "
            "The source is damaged: fetch or export it again."
        )
