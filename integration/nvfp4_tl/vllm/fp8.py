"""The FP8 layers of a mixed-precision checkpoint, which vLLM's own methods run."""

import torch
from torch import Tensor

from nvfp4_linear.checkpoint.base import Contents, Description, Format
from nvfp4_linear.checkpoint.compressed_tensors import CompressedTensors
from nvfp4_linear.checkpoint.experts import expert_of
from nvfp4_linear.checkpoint.layer import Layer
from nvfp4_linear.checkpoint.modelopt import ModelOpt
from nvfp4_linear.checkpoint.scheme import MXFP8, WHOLE, Scheme
from nvfp4_tl.vllm import logger
from nvfp4_tl.vllm_internals import (
    CompressedTensorsConfig,
    Fp8Config,
    LinearBase,
    ModelOptFp8Config,
    ModelOptMxFp8Config,
    QuantizeMethodBase,
    RoutedExperts,
    build_linear_method,
)


def fp8_method(
    description: Description, scheme: Scheme, layer: LinearBase | RoutedExperts
) -> QuantizeMethodBase:
    """The method that vLLM would pick in a checkpoint with only this scheme."""
    logger.info_once("nvfp4_tl leaves the %s layers to vLLM's own kernels", str(scheme))
    is_experts = isinstance(layer, RoutedExperts)
    prefix = layer.layer_name if is_experts else layer.prefix
    if (form := _methods_of(description, scheme, is_experts)) is None:
        block = None if WHOLE in scheme.tile else list(scheme.tile)
        activations = "static" if scheme.activations == "static" else "dynamic"
        config = Fp8Config(
            is_checkpoint_fp8_serialized=True,
            activation_scheme=activations,
            weight_block_size=block,
        )
        return config.get_quant_method(layer, prefix)
    settings = form.quantization_config(Contents({prefix: scheme}, {}, ignore=[]))
    if form is CompressedTensors:
        settings["config_groups"]["group_0"]["targets"] = ["Linear" if is_experts else prefix]
        return CompressedTensorsConfig.from_config(settings).get_quant_method(layer, prefix)
    config = (ModelOptMxFp8Config if scheme == MXFP8 else ModelOptFp8Config).from_config(settings)
    if is_experts:
        return config.get_quant_method(layer, prefix)
    return build_linear_method(config, settings["quant_algo"], prefix)


def scales_as_loaded(description: Description, layer: Layer, stored: Tensor) -> tuple[str, Tensor]:
    """A layer's scales, with the name, type and shape that its method takes."""
    scales = layer.tile_scales(stored)
    if form := _methods_of(description, layer.scheme, expert_of(layer.name) is not None):
        return "weight_scale", form.stored_tile_scales(layer.scheme, scales)
    if WHOLE in layer.scheme.tile:
        return "weight_scale", torch.squeeze(scales)
    return "weight_scale_inv", scales


def _methods_of(description: Description, scheme: Scheme, is_experts: bool) -> type[Format] | None:
    """The format whose methods run this scheme, or None for those of plain FP8 checkpoints."""
    if scheme == MXFP8:
        return ModelOpt
    if isinstance(description, Format) and scheme in description.schemes:
        lacks_method = isinstance(description, ModelOpt) and scheme.activations == "dynamic"
        if not (is_experts and lacks_method):
            return type(description)
    return CompressedTensors if scheme.tile == (1, WHOLE) else None
