"""Importing this teaches transformers to load our checkpoints and ModelOpt's, and save ours."""

from transformers.quantizers import register_quantization_config, register_quantizer
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from nvfp4_linear.checkpoint.config import QUANT_METHOD
from nvfp4_linear.checkpoint.modelopt import ModelOpt
from nvfp4_tl.transformers.quantizer import NVFP4Config, NVFP4Quantizer

for method in QUANT_METHOD, ModelOpt.name:
    if method not in AUTO_QUANTIZER_MAPPING:
        register_quantization_config(method)(NVFP4Config)
        register_quantizer(method)(NVFP4Quantizer)
