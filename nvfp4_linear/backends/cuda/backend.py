"""The host side of an NVIDIA backend: align the tensors, plan the call once, and launch."""

import functools
from abc import abstractmethod

import torch
from torch import Tensor
from torch.nn.functional import pad

from nvfp4_linear.backends.base import Backend, kernel_dtype
from nvfp4_linear.backends.cuda.cost import Chip
from nvfp4_linear.backends.cuda.experts import grouped, step_specs
from nvfp4_linear.backends.cuda.experts.launch import checked_steps
from nvfp4_linear.backends.cuda.family import Family
from nvfp4_linear.backends.cuda.head import checked_shortlist, shortlist_specs
from nvfp4_linear.backends.cuda.launch import Kernels, Launch, aligned, empty, is_dense
from nvfp4_linear.backends.cuda.schedule import Problem
from nvfp4_linear.backends.cuda.selfcheck import checked_kernels
from nvfp4_linear.backends.cuda.tiling import ROW_ALIGNMENT
from nvfp4_linear.backends.kernel_cache import KernelSpec
from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.fusion import UNFUSED, Fused, Fusion, output_width
from nvfp4_linear.moe import Adapter, Experts
from nvfp4_linear.weight import NVFP4Weight, Prepared


class CudaBackend(Backend):
    """Holds a matrix as its family's `Layout` does."""

    groups_experts = True

    @abstractmethod
    def families(self, activations: str) -> tuple[Family, ...]:
        """The families that this setting can use. They share a layout."""

    def choose_family(self, tokens: int, batch_invariant: bool, activations: str) -> Family:
        return self.families(activations)[0]

    def prepare(self, weight: NVFP4Weight) -> Prepared:
        return self.prepare_for(weight, "auto")

    def prepare_for(self, weight: NVFP4Weight, activations: str, gated: bool = False) -> Prepared:
        return self.families(activations)[0].layout.prepare(weight, gated)

    def restore(self, prepared: Prepared, out_features: int, in_features: int) -> NVFP4Weight:
        atoms, exponents, scale = prepared
        self.check_shapes(atoms.shape, exponents.shape, scale.shape, out_features, in_features)
        layout = self.families("fp8" if exponents.numel() else "a16")[0].layout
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
        return self._multiply(x, prepared, bias, out_features, batch_invariant, activations).y

    def fuses(
        self, fusion: Fusion, x: Tensor, prepared: Prepared, out_features: int, activations: str
    ) -> bool:
        in_features = x.shape[1]
        family = self.families(self.precision(prepared.weight_scale.shape, activations))[0]
        is_aligned = in_features % ROW_ALIGNMENT == out_features % ROW_ALIGNMENT == 0
        is_plain = is_aligned and x.dtype == kernel_dtype(x.dtype)
        return is_plain and family.kernels.fuses(fusion, x.dtype, prepared, in_features)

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
        arguments = x, prepared, bias, out_features, batch_invariant, activations
        if not self.fuses(fusion, x, prepared, out_features, activations):
            return super().fused_linear(*arguments, fusion)
        return self._multiply(*arguments, fusion.with_inputs(aligned))

    def _multiply(
        self,
        x: Tensor,
        prepared: Prepared,
        bias: Tensor | None,
        out_features: int,
        batch_invariant: bool,
        activations: str,
        fusion: Fusion = UNFUSED,
    ) -> Fused:
        dtype, device = x.dtype, x.get_device()
        if dtype == torch.float32 or device != torch.cuda.current_device():
            with torch.cuda.device(device):  # TileLang would switch, and not switch back
                arguments = prepared, bias, out_features, batch_invariant, activations, fusion
                results = self._multiply(x.to(kernel_dtype(dtype)), *arguments)
                return results._replace(y=results.y.to(dtype))

        tokens, in_features = x.shape
        width = out_features if fusion is UNFUSED else output_width(out_features, fusion.steps)
        atoms, exponents, scale = prepared
        sizes = atoms.shape, exponents.shape, scale.shape, out_features, in_features
        settings = tokens, batch_invariant, activations
        kernels, launch = _plan_call(self, device, dtype, sizes, *settings)
        if in_features % ROW_ALIGNMENT:
            x = pad(x, (0, -in_features % ROW_ALIGNMENT))
        if bias is not None and (bias.dtype != dtype or bias.stride() != (1,)):
            bias = x.new_empty(out_features).copy_(bias)
        y = empty((tokens, width + -width % ROW_ALIGNMENT), dtype)
        results = kernels.multiply(launch, aligned(x), prepared, bias, y, fusion)
        if width % ROW_ALIGNMENT:
            return Fused(y.new_empty(tokens, width).copy_(y[:, :width]))
        return results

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
        arguments = ids, weights, experts, batch_invariant, activations, adapter
        dtype, device = x.dtype, x.get_device()
        if dtype == torch.float32 or device != torch.cuda.current_device():
            with torch.cuda.device(device):
                return self.experts(x.to(kernel_dtype(dtype)), *arguments).to(dtype)
        if not grouped.can_run(experts, device, dtype):
            return super().experts(x, *arguments)
        plan = grouped.plan_for(self, x, ids, experts, batch_invariant, activations)
        return grouped.run(plan, aligned(x), ids, weights, experts, adapter)

    def rescore(self, logits: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        is_aligned = all(t.shape[1] % ROW_ALIGNMENT == 0 and is_dense(t) for t in (logits, weight))
        if not is_aligned or x.dtype == torch.float32:
            return super().rescore(logits, x, weight, bias)
        with torch.cuda.device(x.device):
            return checked_shortlist(x.get_device(), x.dtype)(logits, x, weight, bias)

    def kernel_specs(self, arch: str, dtype: torch.dtype, activations: str) -> list[KernelSpec]:
        build = arch, kernel_dtype(dtype)
        products = [spec for family in self.families(activations) for spec in family.specs(*build)]
        return products + step_specs(*build) + shortlist_specs(*build)

    def warm_up(self, device: torch.device, dtype: torch.dtype, activations: str = "auto") -> None:
        for family in self.families(activations):
            checked_kernels(family, device_index(device), kernel_dtype(dtype))

    def warm_up_experts(self, device: torch.device, dtype: torch.dtype) -> None:
        checked_steps(device_index(device), kernel_dtype(dtype))

    def precision(self, exponents_shape: torch.Size, activations: str) -> str:
        """The setting that a held matrix runs with. Only FP8's layout has exponents."""
        if exponents_shape.numel() and activations != "fp8":
            raise NVFP4Error(
                f"The weight was prepared for fp8 activations, and cannot run with {activations}. "
                "Prepare it again."
            )
        return "a16" if activations == "fp8" and not exponents_shape.numel() else activations

    def check_shapes(
        self, atoms: torch.Size, exponents: torch.Size, scale: torch.Size, rows: int, columns: int
    ) -> None:
        expected = self.families("a16")[0].layout.packed_shape(rows, columns)
        has_exponents = exponents in ((0, 1), (0, 2), (rows, 1), (rows / 2, 2))
        if atoms != expected or not has_exponents or scale not in ((1,), (rows,)):
            raise NVFP4Error(
                f"The weight has shape {list(atoms)} and its global scale {list(scale)}, but the "
                f"{self.name} backend holds a {rows} x {columns} matrix as {list(expected)} and "
                "[1]. Load weights with load_state_dict."
            )


def device_index(device: torch.device) -> int:
    return torch.cuda.current_device() if device.index is None else device.index


@functools.lru_cache(maxsize=1 << 14)
def _plan_call(
    backend: CudaBackend,
    device: int,
    dtype: torch.dtype,
    sizes: tuple[torch.Size, torch.Size, torch.Size, int, int],  # as `check_shapes` takes them
    tokens: int,
    batch_invariant: bool,
    activations: str,
) -> tuple[Kernels, Launch]:
    backend.check_shapes(*sizes)
    problem, precision = Problem(tokens, *sizes[3:]), backend.precision(sizes[1], activations)
    backend.warm_up(torch.device("cuda", device), dtype, precision)
    family = backend.choose_family(tokens, batch_invariant, precision)
    kernels = checked_kernels(family, device, dtype)
    plan = family.costs.choose_plan(problem, Chip.of(device), batch_invariant)
    return kernels, kernels.launch(problem, plan)
