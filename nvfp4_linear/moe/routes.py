"""Turn a router's choice, which goes by token, into one that goes by expert."""

from collections.abc import Iterator

import torch
from torch import Tensor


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
