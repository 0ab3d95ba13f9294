"""The backend for B200, B300 and Thor: their own FP4 multiply, through PyTorch and cuBLAS.

    quantizer.py        X to NVFP4, with a global scale for each token
    torch._scaled_mm    the block-scaled product, which takes no scale for a token or a row
    epilogue.py         those scales, and the bias

cuBLAS needs the codes row by row, and `mma` needs atoms. A layer holds its weights once, so here
every batch is multiplied in FP4.
"""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from nvfp4_linear.backends.base import Backend, kernel_dtype
from nvfp4_linear.backends.chips import architecture, capability
from nvfp4_linear.backends.cuda.family import kernel_spec
from nvfp4_linear.backends.cuda.launch import aligned
from nvfp4_linear.backends.cuda.tiling import ROW_ALIGNMENT
from nvfp4_linear.backends.kernel_cache import KernelSpec, load_kernels
from nvfp4_linear.backends.selfcheck import Trial, launching
from nvfp4_linear.backends.sm100 import layout
from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.precision import precision_of, searches
from nvfp4_linear.weight import NVFP4Weight, Prepared

# M, N and K end inside a later tile of scales.
_TRIAL_SHAPE = (275, 332, 1224)


class SM100Backend(Backend):
    name = "sm100"
    summary = "PyTorch's block-scaled FP4 matmul, between two TileLang kernels"
    precisions = ("fp4",)
    needs = "an NVIDIA GPU of compute capability 10.x or 11.x"

    def runs_on(self, arch: str) -> bool:
        return capability(arch)[0] in (10, 11)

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
        if precision_of(activations) not in ("auto", *self.precisions):
            raise NVFP4Error(f"sm100 has no {activations} activations; choose auto or fp4.")
        layout.check(prepared, out_features, x.shape[1])
        kernels = checked_kernels(x.device, dtype := kernel_dtype(x.dtype), searches(activations))
        y = kernels.multiply(x.to(dtype), prepared, bias, out_features, batch_invariant)
        return y.to(x.dtype)

    def kernel_specs(self, arch: str, dtype: torch.dtype, activations: str) -> list[KernelSpec]:
        return _specs(arch, kernel_dtype(dtype), searches(activations))

    def warm_up(self, device: torch.device, dtype: torch.dtype, activations: str = "auto") -> None:
        indexed = torch.empty(0, device=device).device  # as `linear` will see it
        checked_kernels(indexed, kernel_dtype(dtype), searches(activations))


class Kernels(NamedTuple):
    quantizer: Callable[..., None]
    epilogue: Callable[..., None]

    def multiply(
        self, x: Tensor, w: Prepared, bias: Tensor | None, rows: int, batch_invariant: bool
    ) -> Tensor:
        tokens = len(x)
        bias = x.new_empty(0) if bias is None else aligned(bias.to(x.dtype))
        y = x.new_empty(tokens, rows + -rows % ROW_ALIGNMENT)
        # TileLang would switch devices, and not switch back.
        with torch.cuda.device(x.device) if x.is_cuda else nullcontext():
            codes, scales, token_scales = self.quantize(x)
            if batch_invariant:  # cuBLAS picks its kernel by the shape, so it gets only one
                tiles = zip(codes.split(layout.TILE_ROWS), scales, strict=True)
                product = torch.cat([_scaled_mm(*tile, w) for tile in tiles])[:tokens]
            else:
                product = _scaled_mm(codes[:tokens], scales, w)
            self.epilogue(product, token_scales[:tokens], w.weight_scale_2, bias, y)
        return y.new_empty(tokens, rows).copy_(y[:, :rows]) if rows % ROW_ALIGNMENT else y

    def quantize(self, x: Tensor) -> Prepared:
        """As `layout.prepare` would hold `quantize_tokens(x)`, but with every row's scale."""
        codes, scales = (x.new_empty(shape, dtype=torch.uint8) for shape in layout.shapes(*x.shape))
        token_scales = x.new_empty(len(codes), dtype=torch.float32)
        if x.shape[1] % ROW_ALIGNMENT:
            x = pad(x, (0, -x.shape[1] % ROW_ALIGNMENT))
        self.quantizer(aligned(x), codes.view(torch.int32), scales.view(torch.int32), token_scales)
        return Prepared(codes, scales, token_scales)


def _scaled_mm(codes: Tensor, scales: Tensor, w: Prepared) -> Tensor:
    """In bfloat16 whatever the input, since sums that lack their scales overflow float16."""
    return torch._scaled_mm(
        codes.view(torch.float4_e2m1fn_x2),
        w.weight.view(torch.float4_e2m1fn_x2).T,
        scales.view(torch.float8_e4m3fn).flatten(),
        w.weight_scale.view(torch.float8_e4m3fn).flatten(),
        out_dtype=torch.bfloat16,
    )


def _specs(arch: str, dtype: torch.dtype, search: bool) -> list[KernelSpec]:
    quantizer = kernel_spec("sm100.quantizer", arch, dtype, "four_or_six" if search else "rtn")
    return [quantizer, kernel_spec("sm100.epilogue", arch, dtype)]


@functools.cache
def checked_kernels(device: torch.device, dtype: torch.dtype, search: bool = False) -> Kernels:
    """Raises `KernelError` unless the three steps together are right on this GPU."""
    kernels = Kernels(*load_kernels(_specs(architecture(device), dtype, search)))
    trial = Trial.of(_TRIAL_SHAPE, device, dtype, "fp4-search" if search else "fp4")
    name = "of sm100, with torch._scaled_mm,"
    # The product is rounded before the bias is added, so a bias that cancels it would fail.
    bias = trial.bias / 8
    trial = trial._replace(expected=trial.expected - trial.bias + bias)
    operands = layout.prepare(trial.weight), bias, trial.weight.out_features
    with launching(name):
        for batch_invariant in (False, True):
            trial.judge(name, kernels.multiply(trial.x, *operands, batch_invariant))
    return kernels
