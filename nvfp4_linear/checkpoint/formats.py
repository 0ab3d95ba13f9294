"""The formats that hold NVFP4, and which of them a config describes."""

from collections.abc import Mapping

from nvfp4_linear.checkpoint.base import Format
from nvfp4_linear.checkpoint.compressed_tensors import CompressedTensors
from nvfp4_linear.checkpoint.modelopt import ModelOpt
from nvfp4_linear.checkpoint.native import Native
from nvfp4_linear.checkpoint.validation import IN_CONFIG, unsupported

FORMATS: dict[str, type[Format]] = {
    Native.name: Native,
    ModelOpt.name: ModelOpt,
    CompressedTensors.name: CompressedTensors,
}


def format_of(config: object) -> type[Format] | None:
    """The format of a `quantization_config`, or of the content of hf_quant_config.json."""
    if not isinstance(config, Mapping):
        return None
    method = config.get("quant_method")
    if not isinstance(method, str):  # older ModelOpt names no method
        return ModelOpt if "quantization" in config or "quant_algo" in config else None
    return ModelOpt if method.lower().startswith(ModelOpt.name) else FORMATS.get(method)


def read_format(config: object) -> Format:
    """Parse such a config. Refuses whatever would change the meaning of the weights unseen."""
    if not isinstance(config, Mapping):
        raise unsupported(IN_CONFIG, config, "an object")
    if (format_type := format_of(config)) is None:
        found = config.get("quant_method")
        raise unsupported(f"{IN_CONFIG}.quant_method", found, " or ".join(FORMATS))
    return format_type(config)
