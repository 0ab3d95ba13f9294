"""What every backend provides."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from nvfp4_linear.weight import NVFP4Weight


class Prepared(NamedTuple):
    """A matrix as one backend holds it. Only that backend knows the layout of the first two."""

    weight: Tensor
    weight_scale: Tensor
    weight_scale_2: Tensor  # the global scale, as in NVFP4Weight


class Backend(ABC):
    """One way to hold NVFP4 weights and multiply by them. Backends keep no per-layer state."""

    name: str
    summary: str  # what it runs, for the log

    @abstractmethod
    def objection(self, device: torch.device) -> str | None:
        """Why this backend cannot run on `device`, or None if it can."""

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
    ) -> Tensor:
        """x [M, K] times the transposed matrix, plus bias: a new contiguous [M, N] of x's dtype.

        M, N and K are at least 1. With `batch_invariant`, a GPU kernel gives a row the same bits
        in every batch.
        """

    def warm_up(self, device: torch.device, dtype: torch.dtype) -> None:  # noqa: B027
        """Load every kernel that inputs of `dtype` can need, so that no later call compiles."""
