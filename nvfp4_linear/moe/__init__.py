"""Mixture-of-experts layers: how their weights are held, and the op that runs them."""

from nvfp4_linear.moe.activation import Activation
from nvfp4_linear.moe.stack import Adapter, Experts, stack, unstack

__all__ = ["Activation", "Adapter", "Experts", "stack", "unstack"]
