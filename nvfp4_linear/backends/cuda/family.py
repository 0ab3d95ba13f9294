"""A family of kernels: one TileLang program, built once for each of its tilings.

Every such program takes the same arguments, and then the `options` of its family's `Kernels`:

    X, *prepared, Bias, Y, Partials, Stalled, tile_tokens, workers, split_tiles, span, share
"""

import threading
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from nvfp4_linear.backends.chips import architecture
from nvfp4_linear.backends.cuda.cost import CostModel
from nvfp4_linear.backends.cuda.launch import Kernels
from nvfp4_linear.backends.cuda.layout import Layout
from nvfp4_linear.backends.kernel_cache import KernelSpec

# TileLang parses a program's source, which Python 3.11 cannot safely do in two threads at once.
_tracing = threading.Lock()


@dataclass(frozen=True, eq=False)
class Family:
    module: str  # within the backends' package; has `program(tiling, dtype, arch)`
    activations: str
    layout: Layout
    costs: CostModel
    kernels: type[Kernels] = Kernels
    helpers: tuple[tuple[Any, ...], ...] = ()  # a module and a form for each quantizer

    def specs(self, arch: str, dtype: torch.dtype) -> list[KernelSpec]:
        """The kernel of each tiling, then the helpers."""
        programs = *((self.module, tiling) for tiling in self.costs.tilings), *self.helpers
        return [kernel_spec(module, arch, dtype, *form) for module, *form in programs]

    def load(self, device: torch.device, dtype: torch.dtype) -> Kernels:
        specs = self.specs(architecture(device), dtype)
        return self.kernels(specs, list(self.costs.tilings), device, dtype)


def kernel_spec(module: str, arch: str, dtype: torch.dtype, *form: object) -> KernelSpec:
    """The kernel of `module.program(*form, dtype, arch)`. TileLang is imported only to build it."""
    dtype_name = str(dtype).removeprefix("torch.")

    def compile() -> Any:
        with _tracing:
            from nvfp4_linear.backends.cuda.compiler import compile_for

            program = import_module(f"nvfp4_linear.backends.{module}").program
            function = program(*form, dtype_name, arch)
        return compile_for(arch, function)

    parts = module.removesuffix(".kernel").replace(".", "_"), arch, dtype_name, *map(str, form)
    return KernelSpec("_".join(parts), Path(__file__).parents[2], compile)
