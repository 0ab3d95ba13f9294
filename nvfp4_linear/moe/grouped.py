"""Run all of a layer's experts in six launches, with no loop or wait on the host."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from nvfp4_linear.backends import Prepared
from nvfp4_linear.backends.base import kernel_dtype
from nvfp4_linear.backends.cuda.backend import CudaBackend, aligned
from nvfp4_linear.backends.cuda.cost import Chip
from nvfp4_linear.backends.cuda.experts import MAX_EXPERTS
from nvfp4_linear.backends.cuda.experts.plan import Load, choose_tiles
from nvfp4_linear.backends.cuda.family import empty
from nvfp4_linear.backends.cuda.launch import Launch, checked_kernels
from nvfp4_linear.backends.cuda.schedule import Plan, Problem, whole_tiles
from nvfp4_linear.backends.cuda.tiling import ROW_ALIGNMENT
from nvfp4_linear.moe.adapter import Adapter
from nvfp4_linear.moe.stack import Experts
from nvfp4_linear.moe.steps import checked_steps


class _Plan(NamedTuple):
    tile_tokens: int
    up: Launch
    down: Launch


def fits_grouped_kernels(experts: Experts) -> bool:
    count, hidden_size = experts.down.weight_scale_2.shape
    is_aligned = hidden_size % ROW_ALIGNMENT == experts.intermediate_size % ROW_ALIGNMENT == 0
    return is_aligned and count <= MAX_EXPERTS


def run_grouped(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    experts: Experts,
    backend: CudaBackend,
    batch_invariant: bool,
    activations: str,
    adapter: Adapter | None = None,
) -> Tensor:
    dtype, device = x.dtype, x.get_device()
    if dtype == torch.float32 or device != torch._C._cuda_getDevice():
        with torch.cuda.device(device):
            arguments = ids, weights, experts, backend, batch_invariant, activations, adapter
            return run_grouped(x.to(kernel_dtype(dtype)), *arguments).to(dtype)

    up, down = experts.up, experts.down
    shapes = ids.shape, up.weight.shape, down.weight.shape, up.weight_scale_2.shape
    sizes = x.shape[1], experts.intermediate_size
    plan = _plan_call(backend, device, dtype, *shapes, *sizes, batch_invariant, activations)
    steps = checked_steps(device, dtype)
    rows, groups = steps.route(ids, len(up.weight), plan.tile_tokens)
    inputs = steps.scatter(aligned(x), rows, (len(groups) - 1) * plan.tile_tokens)
    projected = empty((len(inputs), up.weight_scale_2.shape[1]), dtype)
    _project(plan.up, inputs, up, experts.up_bias, projected, groups)
    if adapter is not None:
        projected += steps.sort(aligned(adapter.up.to(dtype)), rows, len(projected))
    hidden = steps.activate(projected, rows, experts.activation)
    outputs = inputs  # which are no longer needed
    _project(plan.down, hidden, down, experts.down_bias, outputs, groups)
    y = steps.combine(outputs, rows, weights)
    return y if adapter is None else y.add_(adapter.down(steps.unsort(hidden, rows)))


def _project(
    launch: Launch, x: Tensor, stacked: Prepared, bias: Tensor | None, y: Tensor, groups: Tensor
) -> None:
    flat_bias = None if bias is None else bias.to(x.dtype).flatten().contiguous()
    launch(x, stacked.weight.flatten(0, 1), stacked.weight_scale_2.flatten(), flat_bias, y, groups)


@functools.lru_cache(maxsize=1 << 14)
def _plan_call(
    backend: CudaBackend,
    device: int,
    dtype: torch.dtype,
    ids_shape: torch.Size,
    up_shape: torch.Size,
    down_shape: torch.Size,
    up_scale_shape: torch.Size,
    hidden_size: int,
    intermediate_size: int,
    batch_invariant: bool,
    activations: str,
) -> _Plan:
    (count, up_rows), chip = up_scale_shape, Chip.of(device)
    shapes = [(up_rows, hidden_size), (hidden_size, intermediate_size)]
    for held, shape in zip((up_shape, down_shape), shapes, strict=True):
        backend.check_shapes(held[1:] if held[0] == count else held, torch.Size([1]), *shape)
    family = backend.expert_family(ids_shape[0], batch_invariant, activations)
    kernels, load = checked_kernels(family, device, dtype), Load(ids_shape.numel(), count)
    tile_tokens, tilings = choose_tiles(family.costs, chip, load, shapes, batch_invariant)
    launches = []
    for tiling, shape in zip(tilings, shapes, strict=True):
        fullest = Problem(load.most_tiles(tile_tokens) * tiling.block_m, *shape)
        plan = Plan(tiling, whole_tiles(fullest, tiling, chip.sms))
        launches.append(kernels.launch(fullest, plan, tile_tokens=tile_tokens))
    return _Plan(tile_tokens, *launches)
