"""The method for NVFP4 experts whose tokens come and go through one of vLLM's modular exchanges."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from nvfp4_tl.vllm.experts.method import NVFP4ExpertsMethod
from nvfp4_tl.vllm.experts.modular import BatchedExperts, ModularExperts
from nvfp4_tl.vllm.experts.support import refuse_padding
from nvfp4_tl.vllm_internals import (
    FUSED_MOE_UNQUANTIZED_CONFIG,
    FusedMoEKernel,
    RoutedExperts,
    maybe_make_prepare_finalize,
)


class ExchangingExpertsMethod(NVFP4ExpertsMethod):
    """Has a `moe_kernel`: the exchange, around our experts."""

    @property
    def topk_indices_dtype(self) -> torch.dtype:
        asked = self.moe_kernel and self.moe_kernel.prepare_finalize.topk_indices_dtype()
        return asked or torch.int32

    def create_weights(self, layer: RoutedExperts, **sizes: Any) -> None:
        refuse_padding(layer)
        super().create_weights(layer, **sizes)

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        """vLLM's own methods set up the exchange now too. It outlasts a reload."""
        super().process_weights_after_loading(layer)
        self.moe_kernel: FusedMoEKernel = self.moe_kernel or self._kernel(layer)

    def _kernel(self, layer: RoutedExperts) -> FusedMoEKernel:
        exchange = maybe_make_prepare_finalize(
            self.moe,
            FUSED_MOE_UNQUANTIZED_CONFIG,
            routing_tables=layer._expert_routing_tables(),
            allow_new_interface=True,
        )
        if exchange.activation_format.is_batched:
            room = exchange.max_num_tokens_per_rank(), exchange.num_dispatchers()
            experts: ModularExperts = BatchedExperts(self.moe, partial(self.run_held, layer), *room)
        else:
            experts = ModularExperts(self.moe, partial(self.run, layer))
        return FusedMoEKernel(exchange, experts)

    def apply(
        self,
        layer: RoutedExperts,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: object,
        shared_experts_input: Tensor | None,
    ) -> Tensor:
        """An asynchronous exchange runs the shared experts while it waits."""
        return self.moe_kernel.apply(
            *(x, layer.w13_weight, layer.w2_weight, topk_weights, topk_ids, layer.activation),
            *(layer.global_num_experts, layer.expert_map, layer.apply_router_weight_on_input),
            shared_experts=shared_experts,
            shared_experts_input=shared_experts_input,
        )
