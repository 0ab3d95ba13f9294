"""Run experts one at a time through `Backend.linear`. It is slow, and right on every backend."""

import torch
from torch import Tensor

from nvfp4_linear.backends import Backend, Prepared
from nvfp4_linear.moe.routes import busy_experts, by_expert
from nvfp4_linear.moe.stack import Experts, select


def loop_over_experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    experts: Experts,
    backend: Backend,
    batch_invariant: bool,
    activations: str,
) -> Tensor:
    """Each token's weighted sum of its experts, added in float32 in the order of the experts.

    A CUDA graph cannot depend on the routing, so there every expert multiplies every token.
    """

    def project(rows: Tensor, stacked: Prepared, biases: Tensor | None, expert: int) -> Tensor:
        bias = None if biases is None else biases[expert]
        matrix, out_features = select(stacked, expert), stacked.weight_scale_2.shape[1]
        return backend.linear(rows, matrix, bias, out_features, batch_invariant, activations)

    def run(rows: Tensor, expert: int) -> Tensor:
        hidden = experts.activation.apply(project(rows, experts.up, experts.up_bias, expert))
        return project(hidden, experts.down, experts.down_bias, expert)

    is_routed, shares = by_expert(ids, weights, len(experts.up.weight))
    total = x.new_zeros(x.shape, dtype=torch.float32)
    if _is_capturing(x):
        for expert in range(len(shares)):
            weighted = shares[expert, :, None] * run(x, expert)
            total += torch.where(is_routed[expert, :, None], weighted, 0)  # 0 x inf would be NaN
    else:
        for expert, tokens in busy_experts(is_routed):
            total[tokens] += shares[expert, tokens, None] * run(x[tokens], expert)
    return total.to(x.dtype)


def _is_capturing(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()
