"""vLLM's description of a layer's experts: what it means in our terms, and what cannot work."""

import math
from collections.abc import Collection

from nvfp4_linear.checkpoint.scheme import UNQUANTIZED
from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.moe.activation import KINDS, Activation, silu_reaches
from nvfp4_tl.vllm.layers import Mixture
from nvfp4_tl.vllm_internals import FusedMoEConfig, RoutedExperts, VllmConfig

_ALL_TO_ALL = "allgather_reducescatter"  # the default, which needs no modular kernel
# Those that hand any modular kernel its tokens unquantized. The rest need vLLM's own kernels.
_EXCHANGES = (
    *("alltoall_batched", "deepep_high_throughput", "deepep_low_latency", "deepep_v2"),
    *("mooncake_ep", "nixl_ep"),
)
_DEFAULT_LIMIT = 7.0


def activation_of(moe: FusedMoEConfig, layer: str) -> Activation:
    """What vLLM's `apply_moe_activation` computes for these experts."""
    name, gated = moe.activation.value.removesuffix("_no_mul"), moe.activation.is_gated
    limit, alpha, offset = moe.swiglu_limit, moe.swiglu_alpha, moe.swiglu_beta
    if name == "swigluoai":
        return Activation("silu", True, _DEFAULT_LIMIT, _DEFAULT_LIMIT, 1.702, 1.0)
    if name == "swigluoai_uninterleave" and limit:
        return Activation("silu", True, limit, limit, alpha or 1.0, offset or 0.0)
    if name == "swiglustep":
        limit = limit or _DEFAULT_LIMIT
        return Activation("silu", True, silu_reaches(limit), limit)
    if name == "situ" and moe.activation_situ_beta:
        up_limit = max(moe.activation_situ_linear_beta or 0, 0) or math.inf
        return Activation("situ", True, moe.activation_situ_beta, up_limit)
    if alpha in (None, 1) and not offset:
        if name == "silu" and gated and limit:
            return Activation("silu", True, limit, limit)
        if name in KINDS and name != "situ" and not limit:
            return Activation(name, gated)
    raise NVFP4Error(
        f"{layer} has the activation {moe.activation.value} with limit {limit}, alpha {alpha} and "
        f"beta {offset}, which nvfp4_tl does not have. Quantize with --ignore experts."
    )


def exchange_of(layer: RoutedExperts) -> str | None:
    """The --all2all-backend, if it is in use and is not the default."""
    parallel = layer.moe_config.moe_parallel_config
    is_used = parallel.use_all2all_kernels or parallel.use_passthrough_all2all
    return parallel.all2all_backend if is_used and parallel.all2all_backend != _ALL_TO_ALL else None


def refuse_padding(layer: RoutedExperts) -> None:
    """Once the layer has asked its method for the sizes."""
    moe = layer.moe_config
    if (exchange := exchange_of(layer)) and moe.hidden_dim != moe.hidden_dim_unpadded:
        raise NVFP4Error(
            f"{layer.layer_name}: --all2all-backend {exchange} pads the hidden size from "
            f"{moe.hidden_dim_unpadded} to {moe.hidden_dim}, which nvfp4_tl does not follow. Use "
            f"--all2all-backend {_ALL_TO_ALL}."
        )


def refuse_unsupported(layer: RoutedExperts, config: VllmConfig) -> None:
    """Stop the engine at start-up if these experts cannot run as it is set up."""
    name, moe = layer.layer_name, layer.moe_config
    if (exchange := exchange_of(layer)) not in (None, *_EXCHANGES):
        raise NVFP4Error(
            f"{name}: --all2all-backend {exchange} works only with vLLM's own expert kernels. Use "
            f"{_ALL_TO_ALL}, or one of {', '.join(_EXCHANGES)}."
        )
    if config.parallel_config.enable_elastic_ep:
        raise NVFP4Error(
            f"{name}: --enable-elastic-ep works only with vLLM's own expert kernels. Leave it out."
        )
    if layer.expert_map_manager.num_fused_shared_experts:
        raise NVFP4Error(
            f"{name}: shared experts cannot be fused with NVFP4 routed ones. "
            "Unset VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS."
        )
    if layer.apply_router_weight_on_input and moe.experts_per_token != 1:
        raise NVFP4Error(
            f"{name} weights each expert's input, and gives a token {moe.experts_per_token} "
            "experts; vLLM defines that only for one. Check num_experts_per_tok in config.json."
        )


def refuse_unbalanceable(layer: RoutedExperts, mixture: Mixture, first: Mixture) -> None:
    """The load balancer moves every layer's experts through buffers that fit the `first`."""
    moe = layer.moe_config
    if moe.moe_parallel_config.enable_eplb and mixture.scheme.storage != first.scheme.storage:
        raise NVFP4Error(
            f"{first.name} is {first.scheme} and {mixture.name} is {mixture.scheme}, but "
            "--enable-eplb needs all layers' experts alike. Leave it out, or quantize them all."
        )


def refuse_replicas_of_stacks(layer: RoutedExperts, mixture: Mixture) -> None:
    """For stacks that are left to the model's own loading code."""
    if layer.moe_config.num_experts > layer.moe_config.num_logical_experts:
        raise NVFP4Error(
            f"{mixture.name} is stored in 3-D tensors, from which vLLM loads no redundant experts. "
            "Set --eplb-config.num_redundant_experts to 0, or use `weight_tools quantize`."
        )


def refuse_in_gpt_oss(mixture: Mixture, stored_layers: Collection[str]) -> None:
    """vLLM's own methods take this model's experts only as floats, in the stacks of its release."""
    is_single = not mixture.layouts and f"{mixture.name}.0.up_proj" in stored_layers
    if is_single or mixture.scheme != UNQUANTIZED:
        found = "stored as single experts" if is_single else mixture.scheme
        raise NVFP4Error(
            f"{mixture.name} is {found}, which vLLM's gpt-oss does not load. Quantize the model "
            "again, with these experts in NVFP4."
        )


def refuse_misplaced_adapters(layer: RoutedExperts) -> None:
    """vLLM would give these experts the adapters of others, and say nothing."""
    moe, parallel = layer.moe_config, layer.moe_config.moe_parallel_config
    if parallel.enable_eplb:
        cause = "--enable-eplb moves experts without their adapters. Leave it out"
    elif exchange := exchange_of(layer):
        cause = f"--all2all-backend {exchange} sends no adapter ids. Use {_ALL_TO_ALL}"
    elif moe.num_experts % parallel.ep_size:
        cause = (
            f"--enable-expert-parallel must share {moe.num_experts} experts evenly, and there are "
            f"{parallel.ep_size} ranks. Change that"
        )
    else:
        return
    raise NVFP4Error(
        f"{layer.layer_name}: with LoRA on experts, {cause}, or adapt only other layers, as in "
        "--lora-target-modules qkv_proj o_proj."
    )
