"""The host side of an NVIDIA backend: align the tensors, plan the call once, and launch."""

import functools
from abc import abstractmethod

import torch
from torch import Tensor
from torch.nn.functional import pad

from nvfp4_linear.backends.base import Backend, Prepared, kernel_dtype
from nvfp4_linear.backends.cuda.cost import Chip
from nvfp4_linear.backends.cuda.experts import step_specs
from nvfp4_linear.backends.cuda.family import Family, allocate
from nvfp4_linear.backends.cuda.launch import Launch, checked_kernels
from nvfp4_linear.backends.cuda.layout import Layout
from nvfp4_linear.backends.cuda.schedule import Problem
from nvfp4_linear.backends.cuda.tiling import ROW_ALIGNMENT
from nvfp4_linear.backends.kernel_cache import KernelSpec
from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.weight import NVFP4Weight


class CudaBackend(Backend):
    """Holds its layout as `weight`, nothing as `weight_scale`, and the global scale as a vector."""

    layout: Layout

    @abstractmethod
    def families(self, activations: str) -> tuple[Family, ...]:
        """The families that this setting can use."""

    def choose_family(
        self, problem: Problem, chip: Chip, batch_invariant: bool, activations: str
    ) -> Family:
        return self.families(activations)[0]

    def expert_family(self, tokens: int, batch_invariant: bool, activations: str) -> Family:
        return next(family for family in self.families(activations) if family.takes_experts)

    def prepare(self, weight: NVFP4Weight) -> Prepared:
        nothing = weight.scales.new_empty(0)
        return Prepared(self.layout.pack(weight), nothing, weight.global_scale.reshape(-1))

    def restore(self, prepared: Prepared, out_features: int, in_features: int) -> NVFP4Weight:
        packed, _, scale = prepared
        self.check_shapes(packed.shape, scale.shape, out_features, in_features)
        codes, scales = self.layout.unpack(packed, out_features)
        return NVFP4Weight(codes, scales, scale.squeeze(0), in_features)

    def linear(
        self,
        x: Tensor,
        prepared: Prepared,
        bias: Tensor | None,
        out_features: int,
        batch_invariant: bool,
        activations: str = "auto",
    ) -> Tensor:
        dtype, device = x.dtype, x.get_device()
        if dtype == torch.float32 or device != torch._C._cuda_getDevice():
            with torch.cuda.device(device):  # TileLang would switch, and not switch back
                arguments = prepared, bias, out_features, batch_invariant, activations
                return self.linear(x.to(kernel_dtype(dtype)), *arguments).to(dtype)

        packed, _, scale = prepared
        tokens, in_features = x.shape
        shapes = tokens, out_features, in_features, packed.shape, scale.shape
        launch = _plan_call(self, device, dtype, *shapes, batch_invariant, activations)
        if in_features % ROW_ALIGNMENT:
            x = pad(x, (0, -in_features % ROW_ALIGNMENT)).contiguous()
        else:
            x = aligned(x)
        if bias is not None and (bias.dtype != dtype or bias.stride() != (1,)):
            bias = x.new_empty(out_features).copy_(bias)
        rows = out_features + -out_features % ROW_ALIGNMENT
        y = allocate((tokens, rows), (rows, 1), dtype)
        launch(x, packed, scale, bias, y)
        if rows != out_features:
            return y.new_empty(tokens, out_features).copy_(y[:, :out_features])
        return y

    def kernel_specs(self, arch: str, dtype: torch.dtype, activations: str) -> list[KernelSpec]:
        build = arch, kernel_dtype(dtype)
        products = [spec for family in self.families(activations) for spec in family.specs(*build)]
        return products + step_specs(*build)

    def warm_up(self, device: torch.device, dtype: torch.dtype, activations: str = "auto") -> None:
        for family in self.families(activations):
            checked_kernels(family, device_index(device), kernel_dtype(dtype))

    def check_shapes(
        self, packed_shape: torch.Size, scale_shape: torch.Size, rows: int, columns: int
    ) -> None:
        expected = self.layout.packed_shape(rows, columns)
        if packed_shape != expected or scale_shape not in ((1,), (rows,)):
            raise NVFP4Error(
                f"The weight has shape {list(packed_shape)} and its global scale "
                f"{list(scale_shape)}, but the {self.name} backend holds a {rows} x {columns} "
                f"matrix as {list(expected)} and [1]. Load weights with load_state_dict."
            )


def aligned(x: Tensor) -> Tensor:
    """A matrix, or a copy of it, that is contiguous and starts on a 16-byte boundary."""
    if x.stride() == (x.shape[1], 1) and x.data_ptr() % 16 == 0:
        return x
    return x.new_empty(x.shape).copy_(x)


def device_index(device: torch.device) -> int:
    return torch.cuda.current_device() if device.index is None else device.index


@functools.lru_cache(maxsize=1 << 14)
def _plan_call(
    backend: CudaBackend,
    device: int,
    dtype: torch.dtype,
    tokens: int,
    out_features: int,
    in_features: int,
    packed_shape: torch.Size,
    scale_shape: torch.Size,
    batch_invariant: bool,
    activations: str,
) -> Launch:
    backend.check_shapes(packed_shape, scale_shape, out_features, in_features)
    problem = Problem(tokens, out_features, in_features)
    checked = {f: checked_kernels(f, device, dtype) for f in backend.families(activations)}
    chip = Chip.of(device)
    family = backend.choose_family(problem, chip, batch_invariant, activations)
    return checked[family].launch(problem, family.costs.choose_plan(problem, chip, batch_invariant))
