"""Ordinary linears, which can be watched and changed, for layers that transformers holds as one."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from nvfp4_linear.model.fused_experts import FusedExperts

_DOWN = ("down_proj", "w2")
_GATE = ("gate_proj", "w1")


class MergedLinears(nn.ModuleList):
    """Stands in for a linear whose rows are those of several, or some of those of one."""

    rows = slice(None)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([layer(x) for layer in self], dim=-1)[..., self.rows]


class SingleExperts(nn.Module):
    """Stands in for `fused`, a module in which transformers holds experts as 3-D tensors."""

    def __init__(self, fused: Any, experts: Sequence[Mapping[str, nn.Linear]]) -> None:
        super().__init__()
        self._count = len(experts)
        for number, layers in enumerate(experts):
            self.add_module(str(number), nn.ModuleDict(layers))
        self.post_expert_norm = getattr(fused, "post_expert_norm", nn.Identity())
        self._interleaved = not getattr(fused, "is_concatenated", True)
        if hasattr(fused, "has_gate"):
            self._activate = fused._apply_gate if fused.has_gate else fused.act_fn.forward
        elif known := FusedExperts.of(fused):
            self._activate = known.activation.apply

    @staticmethod
    def can_replace(module: nn.Module) -> bool:
        """Whether `module` follows transformers' common interface for experts, or Llama 4's."""
        return hasattr(module, "has_gate") or FusedExperts.of(module) is not None

    def forward(
        self, hidden: Tensor, top_k_index: Tensor | None = None, top_k_weights: Tensor | None = None
    ) -> Tensor:
        output = torch.zeros_like(hidden)
        if top_k_index is None or top_k_weights is None:
            # Llama 4 gives each expert every token, as zeros unless it is routed there.
            for number, tokens in enumerate(hidden.chunk(self._count)):
                if len(routed := tokens.any(dim=1).nonzero().flatten()):
                    output[number * len(tokens) + routed] = self._run(number, tokens[routed])
            return output
        for number in top_k_index.unique().tolist():
            tokens, ranks = torch.where(top_k_index == number)
            answer = self._run(number, hidden[tokens]) * top_k_weights[tokens, ranks, None]
            output.index_add_(0, tokens, answer.to(output.dtype))
        return output

    def _run(self, number: int, x: Tensor) -> Tensor:
        expert = self.get_submodule(str(number))
        layers = sorted(expert.named_children(), key=lambda n: (n[0] in _DOWN, n[0] not in _GATE))
        *gate_and_up, down = (layer for _, layer in layers)
        parts = torch.stack([layer(x) for layer in gate_and_up], dim=2 if self._interleaved else 1)
        return self.post_expert_norm(down(self._activate(parts.flatten(1))))
