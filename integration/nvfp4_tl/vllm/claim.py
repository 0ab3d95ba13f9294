"""Which quantized checkpoints `--quantization nvfp4_tl` takes."""

from collections.abc import Mapping
from typing import Any

from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from nvfp4_linear.checkpoint.base import Format
from nvfp4_linear.checkpoint.config import QUANT_METHOD
from nvfp4_linear.checkpoint.formats import FORMATS, format_of, read_format
from nvfp4_linear.checkpoint.modelopt import MIXED, SETTINGS_FILE, ModelOpt
from nvfp4_linear.checkpoint.scheme import Storage
from nvfp4_linear.errors import NVFP4Error


def claimed_format(settings: Mapping[str, Any], model: str, revision: str | None) -> Format:
    """Parse the quantization settings that vLLM found for `model`, or refuse them by name."""
    if format_of(settings) is None:
        raise _not_nvfp4(f"quant_method {settings.get('quant_method')!r}")
    if _lists_its_layers_elsewhere(settings):
        settings = get_hf_file_to_dict(SETTINGS_FILE, model, revision) or settings
    form = read_format(settings)
    if all(scheme.storage != Storage.NVFP4 for scheme in form.schemes):
        found = " and ".join(sorted(set(map(str, form.schemes)))) or "no layers"
        raise _not_nvfp4(f"{found} in the {form.name} format")
    return form


def _lists_its_layers_elsewhere(settings: Mapping[str, Any]) -> bool:
    """ModelOpt's first mixed-precision exports list them in hf_quant_config.json alone."""
    is_mixed = format_of(settings) is ModelOpt and settings.get("quant_algo") == MIXED
    return is_mixed and "quantized_layers" not in settings


def _not_nvfp4(found: str) -> NVFP4Error:
    return NVFP4Error(
        f"config.json: this checkpoint is already quantized, with {found}; --quantization "
        f"{QUANT_METHOD} takes unquantized checkpoints, and NVFP4 ones in these formats: "
        f"{', '.join(FORMATS)}. Drop the flag to use vLLM's kernels, or run "
        "`weight_tools quantize` on the original model."
    )
