"""Importing this teaches transformers to load our checkpoints and ModelOpt's, and save ours."""

from typing import Any

from transformers import FineGrainedFP8Config
from transformers.quantizers import register_quantization_config, register_quantizer
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AUTO_QUANTIZER_MAPPING

from nvfp4_linear.checkpoint.config import QUANT_METHOD
from nvfp4_linear.checkpoint.formats import describe, format_of
from nvfp4_linear.checkpoint.modelopt import ModelOpt
from nvfp4_tl.transformers.quantizer import NVFP4Config, NVFP4Quantizer


class _FP8Config(FineGrainedFP8Config):
    """ModelOpt keeps an FP8 model's `quant_method` when it makes some of the layers NVFP4."""

    @classmethod
    def from_dict(cls, config: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if format_of(config) is ModelOpt and describe(config).lists_nvfp4:
            return NVFP4Config.from_dict(config | {"quant_method": ModelOpt.name}, *args, **kwargs)
        return FineGrainedFP8Config.from_dict(config, *args, **kwargs)


for method in QUANT_METHOD, ModelOpt.name, "modelopt_fp4", "modelopt_mixed":
    if method not in AUTO_QUANTIZER_MAPPING:
        register_quantization_config(method)(NVFP4Config)
        register_quantizer(method)(NVFP4Quantizer)
for method, config_class in AUTO_QUANTIZATION_CONFIG_MAPPING.items():
    if config_class is FineGrainedFP8Config:
        AUTO_QUANTIZATION_CONFIG_MAPPING[method] = _FP8Config
