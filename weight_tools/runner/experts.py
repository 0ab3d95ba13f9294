"""A mixture's experts as ordinary linear layers, which can be watched and changed one by one."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

_DOWN = ("down_proj", "w2")
_GATE = ("gate_proj", "w1")


class SingleExperts(nn.ModuleList):
    """Stands in for `fused`, a module in which transformers holds experts as 3-D tensors."""

    def __init__(self, fused: Any, experts: Sequence[Mapping[str, nn.Linear]]) -> None:
        super().__init__(map(nn.ModuleDict, experts))
        self._interleaved = not fused.is_concatenated
        self._activate = fused._apply_gate if fused.has_gate else fused.act_fn.forward

    @staticmethod
    def can_replace(module: nn.Module) -> bool:
        """Whether `module` follows transformers' common interface for experts, and adds nothing."""
        return hasattr(module, "has_gate") and not getattr(module, "has_post_expert_norm", False)

    def forward(self, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        output = torch.zeros_like(hidden)
        for number in top_k_index.unique().tolist():
            tokens, ranks = torch.where(top_k_index == number)
            answer = self._run(self[number], hidden[tokens]) * top_k_weights[tokens, ranks, None]
            output.index_add_(0, tokens, answer.to(output.dtype))
        return output

    def _run(self, expert: nn.Module, x: Tensor) -> Tensor:
        layers = sorted(expert.named_children(), key=lambda n: (n[0] in _DOWN, n[0] not in _GATE))
        *gate_and_up, down = (layer for _, layer in layers)
        parts = torch.stack([layer(x) for layer in gate_and_up], dim=2 if self._interleaved else 1)
        return down(self._activate(parts.flatten(1)))
