"""What every backend provides."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from nvfp4_linear.weight import NVFP4Weight

if TYPE_CHECKING:
    from nvfp4_linear.backends.kernel_cache import KernelSpec


def kernel_dtype(dtype: torch.dtype | None) -> torch.dtype:
    """The type whose kernels take this input: a GPU multiplies all but float16 as bfloat16."""
    return torch.float16 if dtype == torch.float16 else torch.bfloat16


class Prepared(NamedTuple):
    """A matrix as one backend holds it. Only that backend knows the layout of the first two."""

    weight: Tensor
    weight_scale: Tensor
    weight_scale_2: Tensor  # the global scale, as in NVFP4Weight


class Backend(ABC):
    """One way to hold NVFP4 weights and multiply by them. Backends keep no per-layer state."""

    name: str
    summary: str  # what it runs, for the log
    precisions: tuple[str, ...]  # the settings of `activations` that it has, beside "auto"
    needs: str  # the chips that `runs_on` accepts, in words

    @abstractmethod
    def runs_on(self, arch: str) -> bool:
        """Whether this backend has kernels for `arch`, as `architecture` names it."""

    @abstractmethod
    def prepare(self, weight: NVFP4Weight) -> Prepared:
        """Put `weight` in this backend's layout. The result may share its memory."""

    @abstractmethod
    def restore(self, prepared: Prepared, out_features: int, in_features: int) -> NVFP4Weight:
        """Undo `prepare`, bit for bit, on whatever device `prepared` now lies."""

    @abstractmethod
    def linear(
        self,
        x: Tensor,
        prepared: Prepared,
        bias: Tensor | None,
        out_features: int,
        batch_invariant: bool,
        activations: str = "auto",
    ) -> Tensor:
        """x [M, K] times the transposed matrix, plus bias: a new contiguous [M, N] of x's dtype.

        M, N and K are at least 1. With `batch_invariant`, a GPU kernel gives a row the same bits
        in every batch.
        """

    def kernel_specs(self, arch: str, dtype: torch.dtype, activations: str) -> list["KernelSpec"]:
        """Every kernel that this backend can need on `arch`. Building them needs no GPU."""
        return []

    def warm_up(  # noqa: B027
        self, device: torch.device, dtype: torch.dtype, activations: str = "auto"
    ) -> None:
        """Load the kernels of `linear` and have each check itself, or raise `KernelError`."""
