"""The method for NVFP4 experts that LoRA adapters may change."""

from functools import partial
from typing import Any

from torch import Tensor

from nvfp4_tl.vllm import logger
from nvfp4_tl.vllm.experts.method import NVFP4ExpertsMethod
from nvfp4_tl.vllm.experts.modular import ModularExperts
from nvfp4_tl.vllm.experts.support import refuse_misplaced_adapters
from nvfp4_tl.vllm_internals import (
    FusedMoEKernel,
    RoutedExperts,
    get_current_vllm_config,
    is_in_target_modules,
    maybe_make_prepare_finalize,
)


def is_lora_target(layer: RoutedExperts) -> bool:
    lora = get_current_vllm_config().lora_config
    return lora is not None and is_in_target_modules(layer.layer_name, lora.target_modules)


class AdaptableExpertsMethod(NVFP4ExpertsMethod):
    """Has a `moe_kernel`, which vLLM's LoRA layer takes over once the weights are loaded."""

    def create_weights(self, layer: RoutedExperts, **sizes: Any) -> None:
        refuse_misplaced_adapters(layer)
        if self.moe.dp_size > 1:
            logger.warning_once(
                "Data-parallel ranks share their experts, but vLLM gives adapters their slots on "
                "each rank apart. Name every adapter that changes experts in --lora-modules, and "
                "let --max-loras hold them all."
            )
        super().create_weights(layer, **sizes)
        experts = ModularExperts(self.moe, partial(self.run, layer))
        exchange = maybe_make_prepare_finalize(
            self.moe, experts.quant_config, allow_new_interface=True
        )
        self.moe_kernel = FusedMoEKernel(exchange, experts)

    def apply(
        self,
        layer: RoutedExperts,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: object,
        shared_experts_input: Tensor | None,
    ) -> Tensor:
        """For a layer that LoRA leaves alone, as in a draft. The kernel still exchanges tokens."""
        return self.moe_kernel.apply(
            *(x, layer.w13_weight, layer.w2_weight, topk_weights, topk_ids, layer.activation),
            *(layer.global_num_experts, layer.expert_map, layer.apply_router_weight_on_input),
        )
