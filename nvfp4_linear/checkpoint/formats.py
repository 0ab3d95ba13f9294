"""The formats that hold NVFP4, and which of them a config describes."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from nvfp4_linear.checkpoint.base import Description, Format
from nvfp4_linear.checkpoint.compressed_tensors import CompressedTensors
from nvfp4_linear.checkpoint.modelopt import MIXED, ModelOpt
from nvfp4_linear.checkpoint.native import Native
from nvfp4_linear.checkpoint.validation import IN_CONFIG, unsupported

FORMATS: dict[str, type[Format]] = {
    Native.name: Native,
    ModelOpt.name: ModelOpt,
    CompressedTensors.name: CompressedTensors,
}
# Methods whose layers only their tensors describe. NVIDIA keeps the name when it adds NVFP4 ones.
_UNLISTED = re.compile(r"(fbgemm_|deepseek_v4_|mx)?fp8|(gpt_oss_)?mxfp4|nvfp4|quark")


def format_of(config: object) -> type[Format] | None:
    """The format of a `quantization_config`, or of the content of hf_quant_config.json."""
    if not isinstance(config, Mapping):
        return None
    if (method := _method(config)) in FORMATS:
        return FORMATS[method]
    has_its_keys = "quantization" in config or config.get("quant_algo")  # under any method, or none
    return ModelOpt if has_its_keys or method.startswith(ModelOpt.name) else None


def describe(config: object, settings_file: Callable[[], Any] = dict) -> Description:
    """Parse such a config, or None. Refuses whatever would change the weights' meaning unseen.

    `settings_file` reads hf_quant_config.json, where ModelOpt's first mixed exports list layers.
    """
    if config is None:
        return Description()
    if not isinstance(config, Mapping):
        raise unsupported(IN_CONFIG, config, "an object")
    if config.get("quant_algo") == MIXED and "quantized_layers" not in config:
        config = settings_file() or config
    if format_type := format_of(config):
        return format_type(config)
    if config.get("qformat_weight") == "fp8_e4m3":  # in Mistral's params.json
        block = [config.get("block_size_out"), config.get("block_size_in")]
        return Description({"weight_block_size": block} if all(block) else {})
    if not _UNLISTED.fullmatch(_method(config)):
        expected = " or ".join([*FORMATS, "fp8", "mxfp4"])
        raise unsupported(f"{IN_CONFIG}.quant_method", config.get("quant_method"), expected)
    return Description(config)


def _method(config: Mapping[str, Any]) -> str:
    method = config.get("quant_method")
    spelled = method.lower() if isinstance(method, str) else ""
    return CompressedTensors.name if spelled == "compressed_tensors" else spelled
