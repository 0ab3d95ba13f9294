"""Importing this teaches transformers to load and save nvfp4_tl checkpoints."""

from transformers.quantizers import register_quantization_config, register_quantizer

from nvfp4_linear.checkpoint.config import QUANT_METHOD
from nvfp4_tl.transformers.quantizer import NVFP4Config, NVFP4Quantizer

register_quantization_config(QUANT_METHOD)(NVFP4Config)
register_quantizer(QUANT_METHOD)(NVFP4Quantizer)
