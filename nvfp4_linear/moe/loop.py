"""Run experts one at a time through `Backend.linear`. It is slow, and right on every backend."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from nvfp4_linear.moe.stack import Adapter, Experts, select
from nvfp4_linear.weight import Prepared

if TYPE_CHECKING:
    from nvfp4_linear.backends import Backend


def loop_over_experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    experts: Experts,
    backend: "Backend",
    batch_invariant: bool,
    activations: str,
    adapter: Adapter | None = None,
) -> Tensor:
    """Each token's weighted sum of its experts."""

    def project(stacked: Prepared, biases: Tensor | None, rows: Tensor, expert: int) -> Tensor:
        bias = None if biases is None else biases[expert]
        matrix, out_features = select(stacked, expert), stacked.weight_scale_2.shape[1]
        return backend.linear(rows, matrix, bias, out_features, batch_invariant, activations)

    def whole(rows: Tensor, expert: int) -> Tensor:
        return down(experts.activation.apply(up(rows, expert)), expert)

    up = partial(project, experts.up, experts.up_bias)
    down = partial(project, experts.down, experts.down_bias)
    count, up_rows = experts.up.weight_scale_2.shape
    if adapter is None:
        return _weighted_sum(whole, count, x.shape[1], x, ids, weights).to(x.dtype)

    routes, shares = ids.reshape(-1, 1), weights.reshape(-1, 1)  # each route is a token of its own
    inputs = x.repeat_interleave(ids.shape[1], dim=0)
    projected = _weighted_sum(up, count, up_rows, inputs, routes, torch.ones_like(shares))
    hidden = experts.activation.apply(projected + adapter.up).to(x.dtype)
    outputs = _weighted_sum(down, count, x.shape[1], hidden, routes, shares)
    return (outputs.unflatten(0, ids.shape).sum(dim=1) + adapter.down(hidden)).to(x.dtype)


def _weighted_sum(
    run: Callable[[Tensor, int], Tensor],
    count: int,
    width: int,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
) -> Tensor:
    """Of `run(rows, expert)`, which is `width` wide, in float32 and in the order of the experts.

    A CUDA graph cannot depend on the routing, so there every expert multiplies every token.
    """
    is_routed, shares = by_expert(ids, weights, count)
    total = x.new_zeros((len(x), width), dtype=torch.float32)
    if _is_capturing(x):
        for expert in range(count):
            weighted = shares[expert, :, None] * run(x, expert)
            total += torch.where(is_routed[expert, :, None], weighted, 0)  # 0 x inf would be NaN
    else:
        for expert, tokens in busy_experts(is_routed):
            total[tokens] += shares[expert, tokens, None] * run(x[tokens], expert)
    return total


def _is_capturing(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def by_expert(ids: Tensor, weights: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Whether each expert has each token, and with what weight: bool and float32 [count, M].

    Ids outside 0 to `count` - 1 land in a spare row, which is dropped. Nothing waits for the GPU.
    """
    rows = torch.where((ids >= 0) & (ids < count), ids, count).long().T
    shape = count + 1, len(ids)
    is_routed = ids.new_zeros(shape, dtype=torch.bool).scatter_(0, rows, True)
    shares = weights.new_zeros(shape).scatter_add_(0, rows, weights.T)
    return is_routed[:count], shares[:count]


def busy_experts(is_routed: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Each expert that has tokens, with their indices. This waits for the GPU."""
    tokens = is_routed.nonzero()[:, 1].split(is_routed.sum(dim=1).tolist())
    return ((expert, own) for expert, own in enumerate(tokens) if len(own))
