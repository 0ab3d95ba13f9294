"""Choose how a layer's experts run."""

import torch
from torch import Tensor

from nvfp4_linear.backends import BACKENDS, Choice, choose_backend
from nvfp4_linear.moe.loop import loop_over_experts
from nvfp4_linear.moe.stack import Experts


def choose_expert_backend(
    device: torch.device,
    backend: str = "auto",
    activations: str = "auto",
    dtype: torch.dtype | None = None,
) -> Choice:
    """As `choose_backend`. The choice's reason also says how the experts run, for the log."""
    choice = choose_backend(device, backend, activations, dtype)
    how = "it has no grouped kernel, so experts run one at a time"
    return choice._replace(reason=f"{choice.reason}; {how}")


def run_experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    experts: Experts,
    backend: str,
    batch_invariant: bool,
    activations: str,
) -> Tensor:
    """The op's result, a new contiguous [M, H] of x's dtype. M and top are at least 1.

    The op has checked shapes, types and devices, but not strides.
    """
    settings = BACKENDS[backend], batch_invariant, activations
    return loop_over_experts(x, ids, weights, experts, *settings)
