"""The small kernels around the two grouped multiplies of a layer of experts.

A route is one token's choice of one expert. Each gets a row in a buffer that is sorted by expert
and padded so that a tile of rows never spans two. The dense kernels multiply such buffers, told of
the tiles by `Groups` (see scheduler.py). No result is read from the padding.

    route      ids            ->  Rows (each route's row, or -1) and Groups
    scatter    x              ->  sorted rows                  ->  first multiply
    activate   gate and up    ->  sorted rows                  ->  second multiply
    combine    sorted rows    ->  y, each token's weighted sum

grouped.py leaves out whichever a backend's multiplies can do without.
"""

import torch

from nvfp4_linear.backends.cuda.family import kernel_spec
from nvfp4_linear.backends.kernel_cache import KernelSpec

STEPS = ("route", "scatter", "activate", "combine")
MAX_EXPERTS = 1024  # `route` gives each a thread


def step_specs(arch: str, dtype: torch.dtype) -> list[KernelSpec]:
    return [kernel_spec(f"cuda.experts.{step}", arch, dtype) for step in STEPS]
