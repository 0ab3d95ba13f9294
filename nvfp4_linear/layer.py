"""What NVFP4Linear and NVFP4Experts share: weights whose layout follows the layer's backend."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from nvfp4_linear.backends import Choice, check_settings
from nvfp4_linear.backends.base import kernel_dtype
from nvfp4_linear.ops import INPUT_DTYPES


class QuantizedLayer(nn.Module, ABC):
    """Holds frozen NVFP4 weights once, in buffers that are laid out as `backend` reads them."""

    _choose_backend: ClassVar[Callable[[torch.device, str, str, torch.dtype], Choice]]
    _packed_names: ClassVar[Sequence[str]]  # of those buffers
    backend: str
    _placed_on: str  # the type of the device for which `backend` was chosen

    def __init__(self, backend: str, activations: str, dtype: torch.dtype | None) -> None:
        super().__init__()
        check_settings(backend, activations)
        self.activations = activations
        self.requested_backend = backend
        self._input_dtype = kernel_dtype(dtype)  # whose kernels have passed their self-check

    def __setattr__(self, name: str, value: Any) -> None:
        """A layout may serve only one setting of `activations`, so a new one repacks the layer."""
        if name != "activations" or self.__dict__.get(name, value) == value:
            return super().__setattr__(name, value)
        device = getattr(self, self._packed_names[0]).device
        self._choose(device, value)  # refuses before anything has changed
        super().__setattr__(name, value)
        return self._repack()

    @abstractmethod
    def _repack(self) -> None:
        """Lay the weights out for the backend that `_choose` gives on their device."""

    def _choose(self, device: torch.device, activations: str | None = None) -> Choice:
        """The backend for `device`. A meta layer waits in the reference layout."""
        requested = "reference" if device.type == "meta" else self.requested_backend
        setting = self.activations if activations is None else activations
        return type(self)._choose_backend(device, requested, setting, self._input_dtype)

    def _register_packed(self, name: str, tensor: Tensor, persistent: bool) -> None:
        """As an ordinary tensor: autograd cannot keep one that was made in inference mode."""
        if tensor.is_inference():
            with torch.inference_mode(False):
                tensor = tensor.clone()
        self.register_buffer(name, tensor, persistent)

    def _fall_back(self, x: Tensor) -> bool:
        """The kernels for x's dtype have failed. Move to another backend, if there is one."""
        self._input_dtype = kernel_dtype(x.dtype)
        if self._choose(x.device).backend.name == self.backend:
            return False
        self._repack()
        return True

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow moves between devices, but let no cast touch the quantized tensors."""
        before = {name: getattr(self, name) for name in self._packed_names}
        device = fn(before[self._packed_names[0]].new_empty(0)).device
        choice = self._choose(device)  # refuses before anything has moved
        super()._apply(fn, recurse)
        for name, tensor in before.items():
            if getattr(self, name).dtype != tensor.dtype:
                setattr(self, name, tensor.to(device))
        if choice.backend.name != self.backend:
            self._repack()
        self._placed_on = device.type
        return self


def autocast(x: Tensor) -> Tensor:
    """`x` in the dtype in which nn.Linear would multiply it."""
    device_type = "cuda" if x.is_cuda else "cpu"
    if torch.is_autocast_enabled(device_type) and x.dtype in INPUT_DTYPES:
        return x.to(torch.get_autocast_dtype(device_type))
    return x
