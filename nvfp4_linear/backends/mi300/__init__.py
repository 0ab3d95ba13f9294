"""The backends for AMD Instinct GPUs: weights decoded in registers, for FP8 or 16-bit MFMA."""

import torch
from torch import Tensor

from nvfp4_linear.backends.base import Backend, kernel_dtype
from nvfp4_linear.backends.kernel_cache import KernelSpec
from nvfp4_linear.backends.mi300 import experts as grouped
from nvfp4_linear.backends.mi300 import layout
from nvfp4_linear.backends.mi300.launch import Kernels, kernel_specs, kernels_for
from nvfp4_linear.backends.mi300.tiling import ARCH, TILINGS, choose_precision, choose_tiling
from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.moe import Adapter, Experts
from nvfp4_linear.precision import precision_of
from nvfp4_linear.weight import NVFP4Weight, Prepared


class MI300Backend(Backend):
    """Holds a matrix as `layout.prepare` gives it, for both precisions."""

    name = "mi300"
    summary = "TileLang MFMA kernels with FP8 or 16-bit activations"
    precisions = tuple(TILINGS)
    arch = ARCH
    needs = f"an AMD GPU of the MI300 series ({arch})"
    groups_experts = True

    def runs_on(self, arch: str) -> bool:
        return arch == self.arch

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
        kernels = self._kernels(x.device, x.dtype, activations)
        precision = choose_precision(self._setting(activations), tokens, batch_invariant)
        tiling = choose_tiling(
            precision, tokens, out_features, kernels.compute_units, batch_invariant
        )
        return kernels.multiply(tiling, x.to(kernel_dtype(x.dtype)), prepared, bias).to(x.dtype)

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
        kernels = self._kernels(x.device, x.dtype, activations)
        inputs = x.to(kernel_dtype(x.dtype)), ids, weights, experts
        settings = batch_invariant, self._setting(activations), adapter
        return grouped.run(kernels, *inputs, *settings).to(x.dtype)

    def kernel_specs(self, arch: str, dtype: torch.dtype, activations: str) -> list[KernelSpec]:
        return list(kernel_specs(arch, kernel_dtype(dtype), self._setting(activations)).values())

    def warm_up(self, device: torch.device, dtype: torch.dtype, activations: str = "auto") -> None:
        indexed = torch.empty(0, device=device).device  # as `linear` will see it
        self._kernels(indexed, dtype, activations)

    def _kernels(self, device: torch.device, dtype: torch.dtype, activations: str) -> Kernels:
        return kernels_for(device, self.arch, kernel_dtype(dtype), self._setting(activations))

    def _setting(self, activations: str) -> str:
        if (precision := precision_of(activations)) not in ("auto", *self.precisions):
            raise NVFP4Error(
                f"{self.name} has no {activations} activations; choose from auto, "
                f"{', '.join(self.precisions)}."
            )
        return precision if "fp8" in self.precisions else "a16"


class MI350Backend(MI300Backend):
    """The same 16-bit kernels. Its FP8 is another format, which ours are not written for."""

    name = "mi350"
    summary = "TileLang MFMA kernels with 16-bit activations"
    precisions = ("a16",)
    arch = "gfx950"
    needs = f"an AMD GPU of the MI350 series ({arch})"
