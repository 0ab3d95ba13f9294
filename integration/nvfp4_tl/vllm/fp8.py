"""The FP8 layers of a mixed-precision checkpoint, which vLLM's own methods run."""

from typing import Any

from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.modelopt import ModelOptFp8Config, build_linear_method

from nvfp4_linear.checkpoint.base import Contents, Format
from nvfp4_linear.checkpoint.modelopt import ALGORITHMS, ModelOpt
from nvfp4_linear.checkpoint.scheme import Scheme
from nvfp4_linear.errors import NVFP4Error
from nvfp4_tl.vllm import logger


def fp8_method(form: Format, scheme: Scheme, layer: LinearBase) -> LinearMethodBase:
    """The method that vLLM would pick in a checkpoint of this format with only this scheme."""
    config = _config(form, scheme, layer.prefix)
    if isinstance(form, ModelOpt):
        modelopt = ModelOptFp8Config.from_config(config)
        return build_linear_method(modelopt, config["quant_algo"], layer.prefix)
    config["config_groups"]["group_0"]["targets"] = [layer.prefix]
    return CompressedTensorsConfig.from_config(config).get_quant_method(layer, layer.prefix)


def fp8_experts_method(form: Format, scheme: Scheme, layer: RoutedExperts) -> FusedMoEMethodBase:
    """Likewise, for a layer's experts."""
    is_modelopt = isinstance(form, ModelOpt)
    if is_modelopt and scheme == ALGORITHMS["FP8_PER_CHANNEL_PER_TOKEN"]:
        raise NVFP4Error(
            f"{layer.layer_name} is FP8 with a scale for each row, which vLLM runs only in "
            "compressed-tensors' format. Use `weight_tools convert --format compressed-tensors`."
        )
    if is_modelopt and scheme == ALGORITHMS["FP8_PB_WO"]:
        config = Fp8Config(is_checkpoint_fp8_serialized=True, weight_block_size=list(scheme.tile))
    else:
        vllm_class = ModelOptFp8Config if is_modelopt else CompressedTensorsConfig
        config = vllm_class.from_config(_config(form, scheme, layer.layer_name))
    return config.get_quant_method(layer, layer.layer_name)


def _config(form: Format, scheme: Scheme, layer: str) -> dict[str, Any]:
    logger.info_once("nvfp4_tl leaves the %s layers to vLLM's own kernels", str(scheme))
    return form.quantization_config(Contents({layer: scheme}, {}, ignore=[]))
