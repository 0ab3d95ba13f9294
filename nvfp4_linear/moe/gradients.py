"""Gradients through frozen experts, in float32. Rounding is ignored."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from nvfp4_linear.backends import Backend
from nvfp4_linear.moe.loop import busy_experts, by_expert
from nvfp4_linear.moe.stack import Experts, unstack


def expert_gradients(
    grad_y: Tensor, x: Tensor, ids: Tensor, weights: Tensor, experts: Experts, backend: Backend
) -> tuple[Tensor, Tensor]:
    """The gradients of x and of the routing weights. One expert is dequantized at a time."""
    grad_x = x.new_zeros(x.shape, dtype=torch.float32)
    grad_weights = weights.new_zeros(weights.shape)
    is_routed, shares = by_expert(ids, weights, len(experts.up.weight))
    with torch.autocast(x.device.type, enabled=False):
        for expert, tokens in busy_experts(is_routed):
            up = unstack(backend, experts.up, expert, x.shape[1]).dequantize()
            down = unstack(backend, experts.down, expert, experts.intermediate_size).dequantize()
            projected = linear(x[tokens].float(), up, _bias(experts.up_bias, expert))
            hidden, pull_back = torch.func.vjp(experts.activation.apply, projected)[:2]
            output = linear(hidden, down, _bias(experts.down_bias, expert))

            grad_output = grad_y[tokens].float()
            grad_share = (grad_output * output).sum(dim=1, keepdim=True)
            grad_weights[tokens] += torch.where(ids[tokens] == expert, grad_share, 0)
            (grad_projected,) = pull_back(shares[expert, tokens, None] * grad_output @ down)
            grad_x[tokens] += grad_projected @ up
    return grad_x.to(x.dtype), grad_weights


def _bias(biases: Tensor | None, expert: int) -> Tensor | None:
    return None if biases is None else biases[expert].float()
