"""The formats that hold NVFP4, and which of them a config describes."""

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
_UNLISTED = ("fp8", "fbgemm_fp8", "deepseek_v4_fp8", "mxfp8", "mxfp4", "gpt_oss_mxfp4")


def format_of(config: object) -> type[Format] | None:
    """The format of a `quantization_config`, or of the content of hf_quant_config.json."""
    if not isinstance(config, Mapping):
        return None
    if (method := _method(config)) in ("", *_UNLISTED):  # older ModelOpt names no method
        return ModelOpt if "quantization" in config or config.get("quant_algo") else None
    return ModelOpt if method.startswith(ModelOpt.name) else FORMATS.get(method)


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
    if _method(config) not in _UNLISTED:
        expected = " or ".join([*FORMATS, "fp8", "mxfp4"])
        raise unsupported(f"{IN_CONFIG}.quant_method", config.get("quant_method"), expected)
    return Description(config)


def _method(config: Mapping[str, Any]) -> str:
    method = config.get("quant_method")
    spelled = method.lower() if isinstance(method, str) else ""
    return CompressedTensors.name if spelled == "compressed_tensors" else spelled
