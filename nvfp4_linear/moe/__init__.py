"""Mixture-of-experts layers: how their weights are held, and the op that runs them."""

from nvfp4_linear.moe.activation import Activation
from nvfp4_linear.moe.dispatch import choose_expert_backend
from nvfp4_linear.moe.stack import Experts, stack, unstack

__all__ = ["Activation", "Experts", "choose_expert_backend", "stack", "unstack"]
