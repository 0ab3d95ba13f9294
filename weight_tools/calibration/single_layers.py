"""Ordinary linears, which can be watched and changed, for layers that transformers holds as one."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from nvfp4_linear.checkpoint.experts import DOWN, GATE, NUMBERED
from nvfp4_linear.model.fused_experts import NORM, FusedExperts, SplitExperts


class MergedLinears(nn.ModuleList):
    """Stands in for a linear whose rows are those of several, or some of those of one."""

    rows = slice(None)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([layer(x) for layer in self], dim=-1)[..., self.rows]


class SingleExperts(SplitExperts):
    """Stands in for `fused`, a module in which transformers holds experts as 3-D tensors."""

    def __init__(self, fused: Any, experts: Sequence[Mapping[str, nn.Linear]]) -> None:
        if hasattr(fused, "has_gate"):
            activate = fused._apply_gate if fused.has_gate else fused.act_fn.forward
        elif known := FusedExperts.of(fused):
            activate = known.activation.apply
        ordered = [{leaf: each[leaf] for leaf in sorted(each, key=_turn)} for each in experts]
        interleaved = not getattr(fused, "is_concatenated", True)
        super().__init__(ordered, activate, interleaved, getattr(fused, NORM, None))

    @staticmethod
    def can_replace(module: nn.Module) -> bool:
        """Whether `module` follows transformers' common interface for experts, or Llama 4's."""
        return hasattr(module, "has_gate") or FusedExperts.of(module) is not None


def _turn(leaf: str) -> int:
    """Gate, up, then down."""
    return {GATE: 0, NUMBERED[GATE]: 0, DOWN: 2, NUMBERED[DOWN]: 2}.get(leaf, 1)
