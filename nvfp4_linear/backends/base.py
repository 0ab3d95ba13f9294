"""What every backend provides."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from nvfp4_linear import shortlist
from nvfp4_linear.fusion import Fused, Fusion, fused_linear
from nvfp4_linear.moe import Adapter, Experts
from nvfp4_linear.moe.loop import loop_over_experts
from nvfp4_linear.weight import NVFP4Weight, Prepared

if TYPE_CHECKING:
    from nvfp4_linear.backends.kernel_cache import KernelSpec


def kernel_dtype(dtype: torch.dtype | None) -> torch.dtype:
    """The type whose kernels take this input: a GPU multiplies all but float16 as bfloat16."""
    return torch.float16 if dtype == torch.float16 else torch.bfloat16


class Backend(ABC):
    """One way to hold NVFP4 weights and multiply by them. Backends keep no per-layer state."""

    name: str
    summary: str  # what it runs, for the log
    precisions: tuple[str, ...]  # those of precision.py that it has, beside "auto"
    needs: str  # the chips that `runs_on` accepts, in words
    groups_experts = False  # `experts` is more than a loop over `linear`

    @abstractmethod
    def runs_on(self, arch: str) -> bool:
        """Whether this backend has kernels for `arch`, as `architecture` names it."""

    def precisions_on(self, arch: str) -> tuple[str, ...]:
        """Those of `precisions` that this architecture has the instructions for."""
        return self.precisions

    @abstractmethod
    def prepare(self, weight: NVFP4Weight) -> Prepared:
        """Put `weight` in this backend's layout. The result may share its memory."""

    def prepare_for(self, weight: NVFP4Weight, activations: str, gated: bool = False) -> Prepared:
        """As `prepare`, for one setting. `gated` says that the rows are gates, then their ups."""
        return self.prepare(weight)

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

    def fuses(
        self, fusion: Fusion, x: Tensor, prepared: Prepared, out_features: int, activations: str
    ) -> bool:
        """Whether its kernels have these steps. Only shapes and types are looked at."""
        return False

    def fused_linear(
        self,
        x: Tensor,
        prepared: Prepared,
        bias: Tensor | None,
        out_features: int,
        batch_invariant: bool,
        activations: str,
        fusion: Fusion,
    ) -> Fused:
        """`linear` with a prologue and an epilogue. Steps that it does not fuse run in PyTorch."""
        arguments = prepared, bias, out_features, batch_invariant, activations
        return fused_linear(lambda rows: self.linear(rows, *arguments), x, fusion)

    def experts(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        experts: Experts,
        batch_invariant: bool,
        activations: str,
        adapter: Adapter | None = None,
    ) -> Tensor:
        """What moe/op.py states: a new contiguous [M, H] of x's dtype. M and top are at least 1."""
        settings = batch_invariant, activations, adapter
        return loop_over_experts(x, ids, weights, experts, self, *settings)

    def rescore(self, logits: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        """What shortlist.py states. `weight` is the head in floats."""
        shortlist.rescore(logits, x, weight, bias)

    def kernel_specs(self, arch: str, dtype: torch.dtype, activations: str) -> list["KernelSpec"]:
        """Every kernel that this backend can need on `arch`. Building them needs no GPU."""
        return []

    def warm_up(  # noqa: B027
        self, device: torch.device, dtype: torch.dtype, activations: str = "auto"
    ) -> None:
        """Load the kernels of `linear` and have each check itself, or raise `KernelError`."""

    def warm_up_experts(self, device: torch.device, dtype: torch.dtype) -> None:  # noqa: B027
        """The same for the further kernels of `experts`."""
