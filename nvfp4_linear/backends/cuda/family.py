"""A family of kernels: one TileLang program, built once for each of its tilings.

Every such program takes its family's operands, and then the same arguments:

    Scale, Bias, Y, Groups, Partials, Stalled, tile_tokens, workers, split_tiles, span, share
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nvfp4_linear.backends.cuda.cost import CostModel
from nvfp4_linear.backends.cuda.layout import Layout
from nvfp4_linear.backends.cuda.schedule import Problem
from nvfp4_linear.backends.kernel_cache import KernelSpec

Kernel = Callable[..., None]

# torch.empty_strided on the current GPU, without the dispatcher, as torch.compile's code calls it.
allocate = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


def empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """A contiguous tensor on the current GPU."""
    return allocate(shape, _strides(shape), dtype)


@functools.lru_cache(maxsize=1 << 14)
def _strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class Quantizer:
    """A kernel that runs first, to bring operands to a lower precision."""

    module: str
    run: Callable[[Kernel, Tensor, Tensor], tuple[Tensor, ...]]  # from x and W to the operands


@dataclass(frozen=True, eq=False)
class Family:
    module: str  # within the backends' package; has `program(tiling, dtype, arch)`
    activations: str
    layout: Layout
    costs: CostModel
    quantizer: Quantizer | None = None  # without one, the operands are x and W
    takes_experts: bool = True
    more_trials: tuple[Problem, ...] = ()  # for the self-check, if its usual one misses a path

    def specs(self, arch: str, dtype: torch.dtype) -> list[KernelSpec]:
        """The kernel of each tiling, then the quantizer's."""
        specs = [kernel_spec(self.module, arch, dtype, tiling) for tiling in self.costs.tilings]
        return specs + ([kernel_spec(self.quantizer.module, arch, dtype)] if self.quantizer else [])


def kernel_spec(module: str, arch: str, dtype: torch.dtype, *form: object) -> KernelSpec:
    """The kernel of `module.program(*form, dtype, arch)`. TileLang is imported only to build it."""
    dtype_name = str(dtype).removeprefix("torch.")

    def compile() -> Any:
        from nvfp4_linear.backends.cuda.compiler import compile_for

        program = import_module(f"nvfp4_linear.backends.{module}").program
        return compile_for(arch, program(*form, dtype_name, arch))

    parts = module.removesuffix(".kernel").replace(".", "_"), arch, dtype_name, *map(str, form)
    return KernelSpec("_".join(parts), Path(__file__).parents[1], compile)
