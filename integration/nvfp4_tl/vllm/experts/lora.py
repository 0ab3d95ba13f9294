"""The method for NVFP4 experts that LoRA adapters may change."""

from typing import Any

from nvfp4_tl.vllm import logger
from nvfp4_tl.vllm.experts.exchange import ExchangingExpertsMethod
from nvfp4_tl.vllm.experts.support import refuse_misplaced_adapters
from nvfp4_tl.vllm_internals import RoutedExperts, get_current_vllm_config, is_in_target_modules


def is_lora_target(layer: RoutedExperts) -> bool:
    lora = get_current_vllm_config().lora_config
    return lora is not None and is_in_target_modules(layer.layer_name, lora.target_modules)


class AdaptableExpertsMethod(ExchangingExpertsMethod):
    """vLLM's LoRA layer takes over its `moe_kernel` once the weights are loaded."""

    def create_weights(self, layer: RoutedExperts, **sizes: Any) -> None:
        refuse_misplaced_adapters(layer)
        if self.moe.dp_size > 1:
            logger.warning_once(
                "Data-parallel ranks share their experts, but vLLM gives adapters their slots on "
                "each rank apart. Name every adapter that changes experts in --lora-modules, and "
                "let --max-loras hold them all."
            )
        super().create_weights(layer, **sizes)
