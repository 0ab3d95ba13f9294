"""Choose how a layer's experts run: all in grouped kernels, or one at a time."""

import functools
import logging

import torch
from torch import Tensor

from nvfp4_linear.backends import BACKENDS, Choice, choose_backend
from nvfp4_linear.backends.base import kernel_dtype
from nvfp4_linear.backends.cuda.backend import CudaBackend, device_index
from nvfp4_linear.backends.cuda.experts import MAX_EXPERTS
from nvfp4_linear.backends.cuda.tiling import ROW_ALIGNMENT
from nvfp4_linear.errors import KernelError
from nvfp4_linear.moe.adapter import Adapter
from nvfp4_linear.moe.grouped import fits_grouped_kernels, run_grouped
from nvfp4_linear.moe.loop import loop_over_experts
from nvfp4_linear.moe.stack import Experts
from nvfp4_linear.moe.steps import checked_steps

logger = logging.getLogger("nvfp4_linear")


def choose_expert_backend(
    device: torch.device,
    backend: str = "auto",
    activations: str = "auto",
    dtype: torch.dtype | None = None,
) -> Choice:
    """As `choose_backend`. The choice's reason also says how the experts run, for the log."""
    choice = choose_backend(device, backend, activations, dtype)
    how = "experts run in its grouped kernels"
    if not isinstance(choice.backend, CudaBackend):
        how = "it has no grouped kernel, so experts run one at a time"
    elif dtype is not None and (cause := _failure(device_index(device), dtype)):
        if backend != "auto":
            raise KernelError(f"backend={backend!r} cannot run experts: {cause}")
        choice, how = choice._replace(is_fallback=True), f"experts run one at a time. {cause}"
    return choice._replace(reason=f"{choice.reason}; {how}")


def run_experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    experts: Experts,
    backend: str,
    batch_invariant: bool,
    activations: str,
    adapter: Adapter | None = None,
) -> Tensor:
    """The op's result, a new contiguous [M, H] of x's dtype. M and top are at least 1.

    The op has checked shapes, types and devices, but not strides.
    """
    chosen = BACKENDS[backend]
    arguments = x, ids, weights, experts
    if isinstance(chosen, CudaBackend):
        if not fits_grouped_kernels(experts):
            _warn_of_sizes()
        elif not _failure(x.get_device(), x.dtype):
            return run_grouped(*arguments, chosen, batch_invariant, activations, adapter)
    return loop_over_experts(*arguments, chosen, batch_invariant, activations, adapter)


@functools.cache
def _failure(device: int, dtype: torch.dtype) -> str | None:
    try:
        checked_steps(device, kernel_dtype(dtype))
    except KernelError as error:
        return str(error)
    return None


@functools.cache
def _warn_of_sizes() -> None:
    logger.warning(
        "These experts run one at a time, which is slow: the grouped kernels need sizes that are "
        "multiples of %d, and at most %d experts.",
        *(ROW_ALIGNMENT, MAX_EXPERTS),
    )
