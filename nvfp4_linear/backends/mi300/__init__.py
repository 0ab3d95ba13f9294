"""The backend for AMD's MI300 series: weights decoded in registers, for FP8 or 16-bit MFMA."""

import torch
from torch import Tensor

from nvfp4_linear.backends.base import Backend, kernel_dtype
from nvfp4_linear.backends.kernel_cache import KernelSpec
from nvfp4_linear.backends.mi300 import layout
from nvfp4_linear.backends.mi300.launch import kernel_specs, kernels_for
from nvfp4_linear.backends.mi300.tiling import ARCH, TILINGS, choose_precision, choose_tiling
from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.weight import NVFP4Weight, Prepared


class MI300Backend(Backend):
    """Holds a matrix as `layout.prepare` gives it, for both precisions."""

    name = "mi300"
    summary = "TileLang MFMA kernels with FP8 or 16-bit activations"
    precisions = tuple(TILINGS)
    needs = f"an AMD GPU of the MI300 series ({ARCH})"

    def runs_on(self, arch: str) -> bool:
        return arch == ARCH  # gfx950's FP8 is another format

    def prepare(self, weight: NVFP4Weight) -> Prepared:
        return layout.prepare(weight)

    def restore(self, prepared: Prepared, out_features: int, in_features: int) -> NVFP4Weight:
        return layout.restore(prepared, out_features, in_features)

    def linear(
        self,
        x: Tensor,
        prepared: Prepared,
        bias: Tensor | None,
        out_features: int,
        batch_invariant: bool,
        activations: str = "auto",
    ) -> Tensor:
        tokens, in_features = x.shape
        layout.check(prepared, out_features, in_features)
        dtype = kernel_dtype(x.dtype)
        kernels = kernels_for(x.device, dtype, self._checked(activations))
        precision = choose_precision(activations, tokens, batch_invariant)
        tiling = choose_tiling(
            precision, tokens, out_features, kernels.compute_units, batch_invariant
        )
        return kernels.multiply(tiling, x.to(dtype), prepared, bias, out_features).to(x.dtype)

    def kernel_specs(self, arch: str, dtype: torch.dtype, activations: str) -> list[KernelSpec]:
        return list(kernel_specs(kernel_dtype(dtype), self._checked(activations)).values())

    def warm_up(self, device: torch.device, dtype: torch.dtype, activations: str = "auto") -> None:
        indexed = torch.empty(0, device=device).device  # as `linear` will see it
        kernels_for(indexed, kernel_dtype(dtype), self._checked(activations))

    def _checked(self, activations: str) -> str:
        if activations not in ("auto", *self.precisions):
            raise NVFP4Error(
                f"{self.name} has no {activations} activations; choose from auto, "
                f"{', '.join(self.precisions)}."
            )
        return activations
