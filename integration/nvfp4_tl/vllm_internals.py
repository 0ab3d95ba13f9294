"""All that the plugin takes from vLLM. No other file imports vLLM.

A name is imported when it is asked for, since every vLLM process loads the plugin and few build a
model.
"""

import os
from importlib import import_module
from typing import Any

RELEASE = "0.35"
ANY_RELEASE_VARIABLE = "NVFP4_TL_ANY_VLLM"

_LAYERS = "vllm.model_executor.layers"
_MOE, _QUANTIZATION = f"{_LAYERS}.fused_moe", f"{_LAYERS}.quantization"
_NAMES = {
    "vllm": "envs",
    "vllm.compilation.passes.inductor_pass": "InductorPass get_pass_context",
    "vllm.config": "CompilationConfig CompilationMode VllmConfig get_current_vllm_config "
    "get_current_vllm_config_or_none",
    "vllm.distributed": "get_pp_group tensor_model_parallel_all_gather",
    "vllm.logger": "init_logger",
    "vllm.lora.utils": "is_in_target_modules",
    _MOE: "FusedMoEConfig FusedMoEMethodBase RoutedExperts",
    f"{_MOE}.activation": "MoEActivation",
    f"{_MOE}.all2all_utils": "maybe_make_prepare_finalize",
    f"{_MOE}.config": "FUSED_MOE_UNQUANTIZED_CONFIG",
    f"{_MOE}.experts.lora_context": "MoELoRAContext",
    f"{_MOE}.experts.lora_experts_mixin": "LoRAExpertsMixin",
    f"{_MOE}.modular_kernel": "FusedMoEActivationFormat FusedMoEExpertsModular FusedMoEKernel",
    f"{_MOE}.topk_weight_and_reduce": "TopKWeightAndReduceDelegate TopKWeightAndReduceNoOP",
    f"{_LAYERS}.linear": "LinearBase LinearMethodBase QKVParallelLinear "
    "StackedColumnParallelLinear UnquantizedLinearMethod "
    "register_weight_loader_v2_supported_method",
    _QUANTIZATION: "register_quantization_config",
    f"{_QUANTIZATION}.base_config": "QuantizationConfig QuantizeMethodBase",
    f"{_QUANTIZATION}.compressed_tensors.compressed_tensors": "CompressedTensorsConfig",
    f"{_QUANTIZATION}.fp8": "Fp8Config",
    f"{_QUANTIZATION}.kv_cache": "BaseKVCacheMethod",
    f"{_QUANTIZATION}.modelopt": "ModelOptFp8Config ModelOptMxFp8Config build_linear_method",
    f"{_LAYERS}.vocab_parallel_embedding": "ParallelLMHead UnquantizedEmbeddingMethod "
    "VocabParallelEmbedding",
    "vllm.model_executor.model_loader.base_loader": "BaseModelLoader",
    "vllm.model_executor.model_loader.reload.layerwise": "initialize_online_processing",
    "vllm.model_executor.model_loader.sharded_state_loader": "ShardedStateLoader",
    "vllm.model_executor.models.utils": "WeightsMapper",
    "vllm.model_executor.parameter": "ModelWeightParameter PerTensorScaleParameter",
    "vllm.model_executor.utils": "is_weights_pre_processed refill_derived replace_parameter",
    "vllm.transformers_utils.config": "get_safetensors_params_metadata",
    "vllm.transformers_utils.repo_utils": "get_hf_file_to_dict",
    "vllm.transformers_utils.runai_utils": "is_runai_obj_uri list_safetensors",
    "vllm.v1.kv_cache_interface": "is_quantized_kv_cache",
}
MODULE_OF = {name: module for module, names in _NAMES.items() for name in names.split()}

# What we override or replace in each class. Were one renamed, ours would silently go unused.
_METHOD = "apply create_weights process_weights_after_loading supports_pre_processed_weights"
OVERRIDDEN = {
    "BaseKVCacheMethod": "create_weights process_weights_after_loading",
    "BaseModelLoader": "create_model",
    "FusedMoEExpertsModular": "_supports_activation _supports_current_device "
    "_supports_no_act_and_mul _supports_parallel_config _supports_quant_scheme activation_format "
    "apply finalize_weight_and_reduce_impl moe_problem_size workspace_shapes",
    "FusedMoEMethodBase": f"{_METHOD} get_fused_moe_quant_config supports_eplb topk_indices_dtype",
    "InductorPass": "uuid",
    "LinearMethodBase": f"{_METHOD} tie_weights",
    "LoRAExpertsMixin": "set_lora_context",
    "QuantizationConfig": "_ignore_unexpected_suffixes apply_vllm_mapper from_config "
    "get_cache_scale_mapper get_config_filenames get_min_capability get_name get_quant_method "
    "get_supported_act_dtypes maybe_update_config override_quantization_method",
    "QuantizeMethodBase": f"{_METHOD} embedding",
    "ShardedStateLoader": "save_model",
}

# vLLM may process a layer twice. It deletes this attribute of the layer when weights are reloaded.
PROCESSED = "_already_called_process_weights_after_loading"


class UnsupportedVLLMError(ImportError):
    """The installed vLLM is not one that the plugin works with."""


def __getattr__(name: str) -> Any:
    if name not in MODULE_OF:
        raise AttributeError(f"{name} is not listed in {__name__}")
    value = find(name)
    for member in OVERRIDDEN.get(name, "").split():
        if not hasattr(value, member):
            raise unsupported(f"Its {name} has no {member}.")
    return value


def find(name: str) -> Any:
    """Whatever members it has."""
    try:
        return getattr(import_module(MODULE_OF[name]), name)
    except (ImportError, AttributeError) as error:
        raise unsupported(f"{MODULE_OF[name]}.{name} cannot be imported: {error}.") from error


def check_release() -> None:
    """In another release, the same names may have other meanings."""
    if not (_version().startswith(f"{RELEASE}.") or os.environ.get(ANY_RELEASE_VARIABLE) == "1"):
        raise unsupported(f"({ANY_RELEASE_VARIABLE}=1 tries it anyway, untested.)")


def unsupported(detail: str) -> UnsupportedVLLMError:
    return UnsupportedVLLMError(
        f"nvfp4_tl works with vLLM {RELEASE}.x, and this is vLLM {_version()}. {detail} "
        f"Run `pip install 'vllm=={RELEASE}.*'`, or serve without nvfp4_tl: `weight_tools convert "
        "--format compressed-tensors` gives a checkpoint that vLLM reads itself."
    )


def _version() -> str:
    return str(getattr(import_module("vllm"), "__version__", "of an unknown version"))
