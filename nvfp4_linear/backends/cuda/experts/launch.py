"""Call the kernels around the grouped multiplies."""

import functools
from typing import Any

import torch
from torch import Tensor

from nvfp4_linear.backends.chips import architecture
from nvfp4_linear.backends.cuda.experts import step_specs
from nvfp4_linear.backends.cuda.experts.plan import Load
from nvfp4_linear.backends.cuda.launch import empty
from nvfp4_linear.backends.kernel_cache import load_kernels
from nvfp4_linear.backends.selfcheck import judge, launching
from nvfp4_linear.moe.activation import KINDS, Activation


class Steps:
    """On the current GPU. Activations are contiguous, and their rows a multiple of 16 bytes."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        kernels = load_kernels(step_specs(architecture(device), dtype))
        self._route, self._scatter, self._activate, self._combine = kernels

    def route(self, ids: Tensor, experts: int, tile_tokens: int) -> tuple[Tensor, Tensor]:
        """Each route's row, and the table of tiles, which has room for any routing."""
        rows = empty(tuple(ids.shape), torch.int32)
        groups = empty((1 + Load(ids.numel(), experts).most_tiles(tile_tokens),), torch.int32)
        self._route(ids.contiguous().view(-1), rows.view(-1), groups, experts, tile_tokens)
        return rows, groups

    def scatter(self, x: Tensor, rows: Tensor, sorted_rows: int) -> Tensor:
        result = empty((sorted_rows, x.shape[1]), x.dtype)
        self._scatter(x, rows, result)
        return result

    def activate(self, projected: Tensor, rows: Tensor, activation: Activation) -> Tensor:
        hidden = empty((len(projected), projected.shape[1] // activation.parts), projected.dtype)
        kind, _, *numbers = activation.fields
        self._activate(projected, rows.view(-1), hidden, KINDS.index(kind), *map(float, numbers))
        return hidden

    def combine(self, outputs: Tensor, rows: Tensor, weights: Tensor, experts: int = 0) -> Tensor:
        """Given the number of `experts`, the outputs are unsorted, and `rows` are their ids."""
        y = empty((len(rows), outputs.shape[1]), outputs.dtype)
        self._combine(outputs, rows, weights.contiguous(), y, experts)
        return y

    def sort(self, by_route: Tensor, rows: Tensor, sorted_rows: int) -> Tensor:
        """As `scatter`, from a row for each route."""
        return self.scatter(by_route, rows.view(-1, 1), sorted_rows)

    def unsort(self, values: Tensor, rows: Tensor) -> Tensor:
        """A row for each route, of zeros if its expert is absent."""
        rows = rows.view(-1, 1)
        return self.combine(values, rows, torch.ones_like(rows, dtype=torch.float32))


@functools.cache
def checked_steps(device_index: int, dtype: torch.dtype) -> Steps:
    """Raises `KernelError` unless they are right on this GPU."""
    device = torch.device("cuda", device_index)
    with torch.cuda.device(device):
        steps = Steps(device, dtype)
        with launching("for experts"):
            _check(steps, device, dtype)
    return steps


def _check(steps: Steps, device: torch.device, dtype: torch.dtype) -> None:
    """With experts whose first matrix is the identity, and whose second is 2 to the expert."""
    tokens, top, experts, tile_tokens, width = 77, 3, 5, 16, 48
    options: dict[str, Any] = {"generator": torch.Generator().manual_seed(0), "device": "cpu"}
    x = torch.randn(tokens, width, dtype=dtype, **options)
    ids = torch.randint(-1, experts + 1, (tokens, top), dtype=torch.int32, **options)
    weights = torch.rand(tokens, top, dtype=torch.float32, **options)
    gains = (weights * 2.0**ids * (ids >= 0) * (ids < experts)).sum(dim=1, keepdim=True)

    rows, groups = steps.route(ids.to(device), experts, tile_tokens)
    inputs = steps.scatter(x.to(device), rows, (len(groups) - 1) * tile_tokens)
    is_used = torch.arange(len(groups) - 1, device=device) < groups[0]
    factors = (is_used * 2.0 ** groups[1:]).repeat_interleave(tile_tokens)[:, None].to(dtype)
    for kind in KINDS:
        activation = Activation(kind, True, 1.5, 1.25, 1.75, 0.5)
        y = steps.combine(
            steps.activate(inputs, rows, activation) * factors, rows, weights.to(device)
        )
        judge(f"for experts with {kind}", y.cpu(), gains * activation.apply(x.float()))
