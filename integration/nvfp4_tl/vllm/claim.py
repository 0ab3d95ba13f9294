"""Which checkpoints `--quantization nvfp4_tl` takes."""

from collections.abc import Mapping
from typing import Any

from nvfp4_linear.checkpoint.base import Format
from nvfp4_linear.checkpoint.config import QUANT_METHOD
from nvfp4_linear.checkpoint.formats import FORMATS, describe
from nvfp4_linear.checkpoint.headers import Spec
from nvfp4_linear.checkpoint.index import Index
from nvfp4_linear.checkpoint.modelopt import SETTINGS_FILE
from nvfp4_linear.errors import NVFP4Error
from nvfp4_tl.vllm_internals import get_hf_file_to_dict


def claimed_index(
    config: Mapping[str, Any],
    settings: Mapping[str, Any] | None,
    stored: Mapping[str, Spec],
    model: str,
    revision: str | None,
) -> Index:
    """Of an NVFP4 checkpoint or an unquantized one. `settings` are those that vLLM found."""
    description = describe(settings, lambda: get_hf_file_to_dict(SETTINGS_FILE, model, revision))
    index = Index(config, description, stored)
    if index.is_nvfp4 or not (settings or index.layers):
        return index
    if not settings:
        weight = next(iter(index.layers.values())).parts.weight
        found = f"no config for it: {weight} is {stored[weight]}"
    elif isinstance(description, Format):
        schemes = " and ".join(sorted(set(map(str, description.schemes)))) or "no layers"
        found = f"{schemes} in the {description.name} format"
    else:
        found = f"quant_method {settings.get('quant_method')!r}"
    raise NVFP4Error(
        f"This checkpoint is already quantized, with {found}. --quantization {QUANT_METHOD} "
        f"takes unquantized checkpoints, and NVFP4 ones in these formats: {', '.join(FORMATS)}. "
        "Drop the flag to use vLLM's kernels, or run `weight_tools quantize` on it."
    )
