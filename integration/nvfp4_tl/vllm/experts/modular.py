"""Our experts as one of vLLM's modular kernels, which its LoRA layer and its exchanges need.

vLLM holds the adapters and multiplies by them, with its own kernels, into buffers of zeros.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.moe import Adapter
from nvfp4_tl.vllm_internals import (
    FUSED_MOE_UNQUANTIZED_CONFIG,
    FusedMoEActivationFormat,
    FusedMoEConfig,
    FusedMoEExpertsModular,
    LoRAExpertsMixin,
    MoEActivation,
    MoELoRAContext,
    TopKWeightAndReduceDelegate,
    TopKWeightAndReduceNoOP,
)

Run = Callable[[Tensor, Tensor, Tensor, Adapter | None], Tensor]  # x, ids, weights, adapter


class ModularExperts(LoRAExpertsMixin, FusedMoEExpertsModular):
    def __init__(self, moe: FusedMoEConfig, run: Run, *room: int) -> None:
        super().__init__(moe, FUSED_MOE_UNQUANTIZED_CONFIG, *room)  # tokens arrive unrounded
        self._run = run
        count, hidden = moe.num_local_experts, moe.hidden_dim
        inner = moe.intermediate_size_per_partition
        self._up_rows = inner * (2 if moe.is_act_and_mul else 1)
        # LoRA picks its tiles by the weights' shapes, which our layouts do not show.
        self._shapes = {
            "w1": torch.empty(count, self._up_rows, hidden, device="meta"),
            "w2": torch.empty(count, hidden, inner, device="meta"),
        }

    def set_lora_context(self, ctx: MoELoRAContext) -> None:
        if not hasattr(ctx.punica_wrapper, "token_mapping_meta"):
            raise NVFP4Error(
                f"vLLM has no LoRA kernels for experts on the {ctx.punica_wrapper.device}. Adapt "
                "only other layers, as in --lora-target-modules qkv_proj o_proj."
            )
        super().set_lora_context(ctx)

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None,
        apply_router_weight_on_input: bool,
        **unused: object,
    ) -> None:
        ids, weights, adapter = topk_ids.int(), topk_weights.float(), None
        if apply_router_weight_on_input:  # vLLM has done so
            weights = torch.ones_like(weights)
        if (lora := self._lora_context) is not None and _may_adapt_a_token(lora):
            adapter = self._adapter(lora, hidden_states, ids, weights, expert_map)
        output.copy_(self._run(hidden_states, ids, weights, adapter))

    def _adapter(
        self,
        lora: MoELoRAContext,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        expert_map: Tensor | None,
    ) -> Adapter:
        (tokens, top), x = ids.shape, x.to(lora.w2_lora_a_stacked[0].dtype)
        ids, weights = ids.contiguous(), weights.contiguous()
        common = {"topk_weights": weights, "num_tokens": tokens, "top_k_num": top, **self._shapes}
        up = x.new_zeros(tokens * top, self._up_rows)
        slots, experts, padded, adapters = self.apply_w13_lora(
            lora, y=up, x=x, topk_ids=ids, expert_map=expert_map, **common
        )
        if self.moe_config.activation == MoEActivation.SWIGLUOAI:  # gates and ups alternate
            up = up.unflatten(1, (-1, 2)).mT.flatten(1)

        def down(hidden: Tensor) -> Tensor:
            weighted = x.new_zeros(tokens, top, x.shape[1])
            self.apply_w2_lora(
                lora,
                y=weighted,
                x=hidden.to(x.dtype),
                sorted_token_ids_lora=slots,
                expert_ids_lora=experts,
                num_tokens_post_padded_lora=padded,
                token_lora_mapping=adapters,
                **common,
            )
            return weighted.sum(dim=1)

        return Adapter(up, down)

    def moe_problem_size(
        self, x: Tensor, w1: Tensor, w2: Tensor, ids: Tensor
    ) -> tuple[int, int, int, int, int]:
        return len(w1), len(x), self._up_rows, x.shape[1], ids.shape[1]

    def workspace_shapes(
        self, tokens: int, up_rows: int, hidden_size: int, *unused: object
    ) -> tuple[tuple[int, ...], ...]:
        """No scratch memory, and the output."""
        return (0,), (0,), (tokens, hidden_size)

    def finalize_weight_and_reduce_impl(self) -> TopKWeightAndReduceNoOP:
        return TopKWeightAndReduceNoOP()

    @staticmethod
    def activation_format() -> FusedMoEActivationFormat:
        return FusedMoEActivationFormat.PaddedStandard  # a row whose ids are -1 is skipped

    @staticmethod
    def _supports(*setting: object) -> bool:
        """vLLM asks only when it picks among its own kernels. support.py makes our refusals."""
        return True

    _supports_current_device = _supports_no_act_and_mul = _supports_quant_scheme = _supports
    _supports_activation = _supports_parallel_config = _supports


class BatchedExperts(ModularExperts):
    """For x [experts, rows, hidden], with each expert's own tokens in its first rows.

    `run` takes the ids of this rank's experts. The exchange applies the routing weights.
    """

    def apply(  # type: ignore[override]
        self, output: Tensor, hidden_states: Tensor, expert_tokens_meta: Any, **unused: object
    ) -> None:
        (count, rows, _), device = hidden_states.shape, hidden_states.device
        tokens = expert_tokens_meta.expert_num_tokens[:count, None]
        experts = torch.arange(count, dtype=torch.int32, device=device)[:, None]
        ids = torch.where(torch.arange(rows, device=device) < tokens, experts, -1).view(-1, 1)
        weights = torch.ones_like(ids, dtype=torch.float32)
        output.copy_(self._run(hidden_states.flatten(0, 1), ids, weights, None).view_as(output))

    def moe_problem_size(
        self, x: Tensor, w1: Tensor, w2: Tensor, ids: Tensor
    ) -> tuple[int, int, int, int, int]:
        return len(w1), x.shape[1], self._up_rows, x.shape[2], ids.shape[1]

    def workspace_shapes(
        self, tokens: int, up_rows: int, hidden_size: int, *unused: object
    ) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (self.moe_config.num_local_experts, tokens, hidden_size)

    def finalize_weight_and_reduce_impl(self) -> TopKWeightAndReduceDelegate:
        return TopKWeightAndReduceDelegate()

    @staticmethod
    def activation_format() -> FusedMoEActivationFormat:
        return FusedMoEActivationFormat.BatchedExperts


def _may_adapt_a_token(lora: MoELoRAContext) -> bool:
    """vLLM skips its own kernels by the same flag, and captures CUDA graphs for both cases."""
    has_other_ranks_tokens = lora.local_token_lora_mapping is not None
    return has_other_ranks_tokens or not lora.punica_wrapper.token_mapping_meta.no_lora_flag_cpu
