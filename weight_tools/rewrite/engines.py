"""What vLLM and transformers are known to refuse or get wrong, in a checkpoint that is sound."""

from collections.abc import Iterator, Mapping
from typing import Any

from nvfp4_linear.checkpoint.base import Contents, Format
from nvfp4_linear.checkpoint.compressed_tensors import CompressedTensors
from nvfp4_linear.checkpoint.experts import expert_of
from nvfp4_linear.checkpoint.scheme import Storage

# The dense model types that transformers misreads or fails on, in compressed-tensors.
_MISREAD = (
    "blip-2 cosmos3_edge ergo falcon gpt_bigcode hrm_text mamba2 modernbert-decoder molmo2 "
    "nanochat olmo_hybrid recurrent_gemma zamba zamba2"
)
# The starts of the model types that vLLM quantizes only by its own methods.
_CLOSED_TO_PLUGINS = "inkling2", "muse_spark", "nemotron4"
# By model type: the layers whose names vLLM keeps from its methods, so that none can be spared.
_NAMELESS = {"minicpm3": ".q_a_proj", "molmo2": ".transformer.blocks."}
# The model types whose attention in vLLM cannot load the scales of a KV cache.
_WITHOUT_KV_SCALES = "dory", "lfm2", "lfm2_moe", "lfm2_vl", "zamba2"


def known_faults(target: type[Format], config: Mapping[str, Any], contents: Contents) -> list[str]:
    kind = str(config.get("model_type"))
    in_transformers = _in_compressed_tensors(kind, contents) if target is CompressedTensors else ()
    return [*in_transformers, *_in_vllm(kind, config, contents)]


def _in_compressed_tensors(kind: str, contents: Contents) -> Iterator[str]:
    remedy = "For transformers, use the nvfp4_tl format."
    experts = (scheme for layer, scheme in contents.schemes.items() if expert_of(layer))
    if any(scheme.storage == Storage.NVFP4 for scheme in experts):
        yield (
            "transformers gives wrong output for NVFP4 experts in compressed-tensors; vLLM does "
            f"not. {remedy}"
        )
    elif kind in _MISREAD.split():
        yield f"transformers misreads or refuses a {kind} model in compressed-tensors. {remedy}"


def _in_vllm(kind: str, config: Mapping[str, Any], contents: Contents) -> Iterator[str]:
    is_unlimited_ocr_2 = kind.startswith("unlimited") and config.get("sparse_attention_config")
    if kind.startswith(_CLOSED_TO_PLUGINS) or is_unlimited_ocr_2:
        yield f"vLLM will refuse the result: its {kind} model does not accept nvfp4_tl."
    if kind in _NAMELESS and (spared := [n for n in contents.ignore if _NAMELESS[kind] in n]):
        yield f"vLLM will refuse the result: it cannot leave {spared[0]} in floats."
    if kind in _WITHOUT_KV_SCALES and contents.has_kv_scales:
        yield (
            f"vLLM will refuse the result: its {kind} model has no place for KV scales. Quantize "
            "without --kv-cache."
        )
    if kind.startswith("cosmos3"):
        yield (
            f"vLLM looks for a {kind} model's weights only in a subfolder named transformer. Link "
            "the result's safetensors files there."
        )
