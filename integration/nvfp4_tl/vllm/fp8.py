"""The FP8 layers of a mixed-precision checkpoint, which vLLM's own methods run."""

from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from vllm.model_executor.layers.quantization.modelopt import ModelOptFp8Config, build_linear_method

from nvfp4_linear.checkpoint.base import Contents, Format
from nvfp4_linear.checkpoint.modelopt import ModelOpt
from nvfp4_linear.checkpoint.scheme import Scheme


def fp8_method(form: Format, scheme: Scheme, layer: LinearBase) -> LinearMethodBase:
    """The method that vLLM would pick in a checkpoint of this format with only this scheme."""
    config = form.quantization_config(Contents({layer.prefix: scheme}, {}, ignore=[]))
    if isinstance(form, ModelOpt):
        modelopt = ModelOptFp8Config.from_config(config)
        return build_linear_method(modelopt, config["quant_algo"], layer.prefix)
    config["config_groups"]["group_0"]["targets"] = [layer.prefix]
    return CompressedTensorsConfig.from_config(config).get_quant_method(layer, layer.prefix)
