"""Run all of a layer's experts in a few launches, with no loop or wait on the host."""

import functools
import logging
import math
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from nvfp4_linear.backends.cuda.cost import Chip
from nvfp4_linear.backends.cuda.experts import MAX_EXPERTS
from nvfp4_linear.backends.cuda.experts.launch import Steps, checked_steps
from nvfp4_linear.backends.cuda.experts.plan import Load, choose_tiles, plan_unsorted
from nvfp4_linear.backends.cuda.launch import Kernels, Launch, Routing, aligned, empty
from nvfp4_linear.backends.cuda.schedule import Plan, Problem, whole_tiles
from nvfp4_linear.backends.cuda.selfcheck import checked_kernels
from nvfp4_linear.backends.cuda.tiling import ROW_ALIGNMENT
from nvfp4_linear.errors import KernelError
from nvfp4_linear.fusion import UNFUSED, Fusion, Step, output_width
from nvfp4_linear.moe import Adapter, Experts
from nvfp4_linear.weight import Prepared

if TYPE_CHECKING:
    from nvfp4_linear.backends.cuda.backend import CudaBackend

logger = logging.getLogger("nvfp4_linear")


class ExpertsPlan(NamedTuple):
    kernels: Kernels
    steps: Steps
    tile_tokens: int
    sorted: tuple[Launch, ...]  # up, then down
    unsorted: tuple[Launch, ...]  # the same, if so few routes are not worth sorting


def can_run(experts: Experts, device: int, dtype: torch.dtype) -> bool:
    count, hidden_size = experts.down.weight_scale_2.shape
    return _can_run(count, hidden_size, experts.intermediate_size, device, dtype)


@functools.cache
def _can_run(count: int, hidden: int, inner: int, device: int, dtype: torch.dtype) -> bool:
    if hidden % ROW_ALIGNMENT or inner % ROW_ALIGNMENT or count > MAX_EXPERTS:
        logger.warning(
            "These experts run one at a time, which is slow: the grouped kernels need sizes that "
            "are multiples of %d, and at most %d experts.",
            *(ROW_ALIGNMENT, MAX_EXPERTS),
        )
        return False
    try:
        checked_steps(device, dtype)
    except KernelError:  # `choose_expert_backend` tells of it
        return False
    return True


def run(
    plan: ExpertsPlan,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    experts: Experts,
    adapter: Adapter | None = None,
) -> Tensor:
    kernels, steps, count = plan.kernels, plan.steps, len(experts.up.weight)
    fusion = Fusion(Step.ACTIVATE, activation=experts.activation)
    if adapter is not None or not kernels.fuses(fusion, x.dtype, experts.up, x.shape[1]):
        fusion = UNFUSED

    def project(
        launch: Launch,
        x: Tensor,
        w: Prepared,
        bias: Tensor | None,
        fusion: Fusion,
        routing: Routing,
    ) -> Tensor:
        y = empty((height, output_width(w.weight_scale_2.shape[1], fusion.steps)), x.dtype)
        flat = Prepared(*(tensor.flatten(0, 1) for tensor in w))
        flat_bias = None if bias is None else bias.to(x.dtype).flatten().contiguous()
        return kernels.multiply(launch, x, flat, flat_bias, y, fusion, routing).y

    if plan.unsorted and fusion.steps:
        (up, down), ids, height = plan.unsorted, ids.contiguous(), ids.numel()
        routing = Routing(ids.view(-1), top=ids.shape[1])
        hidden = project(up, x, experts.up, experts.up_bias, fusion, routing)
        routing = Routing(ids.view(-1), top=1, is_ready=True)
        outputs = project(down, hidden, experts.down, experts.down_bias, UNFUSED, routing)
        return steps.combine(outputs, ids, weights, count)

    (up, down), (rows, groups) = plan.sorted, steps.route(ids, count, plan.tile_tokens)
    height = (len(groups) - 1) * plan.tile_tokens
    routing = Routing(groups, is_ready=True, rows=rows)
    if not kernels.scatters:
        x = steps.scatter(x, rows, height)
    first = routing._replace(x_is_sorted=not kernels.scatters)
    hidden = project(up, x, experts.up, experts.up_bias, fusion, first)
    del x
    if adapter is not None:
        hidden += steps.sort(aligned(adapter.up.to(hidden.dtype)), rows, height)
    if not fusion.steps:
        hidden = steps.activate(hidden, rows, experts.activation)
    outputs = project(down, hidden, experts.down, experts.down_bias, UNFUSED, routing)
    y = steps.combine(outputs, rows, weights)
    return y if adapter is None else y.add_(adapter.down(steps.unsort(hidden, rows)))


def plan_for(
    backend: "CudaBackend",
    x: Tensor,
    ids: Tensor,
    experts: Experts,
    batch_invariant: bool,
    activations: str,
) -> ExpertsPlan:
    held = tuple(tuple(tensor.shape for tensor in w) for w in (experts.up, experts.down))
    sizes = ids.shape, held, (x.shape[1], experts.intermediate_size)
    return _plan(backend, x.get_device(), x.dtype, *sizes, batch_invariant, activations)


@functools.lru_cache(maxsize=1 << 14)
def _plan(
    backend: "CudaBackend",
    device: int,
    dtype: torch.dtype,
    ids_shape: torch.Size,
    held: tuple[tuple[torch.Size, ...], ...],  # the shapes of each projection's stacked tensors
    widths: tuple[int, int],  # each projection's columns
    batch_invariant: bool,
    activations: str,
) -> ExpertsPlan:
    count, chip, shapes = held[0][2][0], Chip.of(device), []
    for (atoms, exponents, scale), columns in zip(held, widths, strict=True):
        shapes.append((scale[1], columns))
        one = atoms[1:] if atoms[0] == count else atoms
        backend.check_shapes(one, exponents[1:], scale[1:], *shapes[-1])
    precision = backend.precision(held[0][1], activations)
    family = backend.choose_family(ids_shape[0], batch_invariant, precision)
    kernels, load = checked_kernels(family, device, dtype), Load(ids_shape.numel(), count)

    tile_tokens, tilings = choose_tiles(family.costs, chip, load, shapes, batch_invariant)
    expert_bytes = sum(map(math.prod, shapes)) * family.costs.weight_bytes
    is_few = ids_shape[0] == 1 or not load.is_worth_sorting(expert_bytes)
    launches, unsorted = [], []
    for tiling, shape in zip(tilings, shapes, strict=True):
        fullest = Problem(load.most_tiles(tile_tokens) * tiling.block_m, *shape)
        plan = Plan(tiling, whole_tiles(fullest, tiling, chip.sms))
        launches.append(kernels.launch(fullest, plan, tile_tokens=tile_tokens))
        if kernels.takes_unsorted_routes and is_few:
            planned = plan_unsorted(family.costs, chip, load, shape, batch_invariant)
            unsorted.append(kernels.launch(*planned, tile_tokens=1))
    return ExpertsPlan(
        kernels, checked_steps(device, dtype), tile_tokens, (*launches,), (*unsorted,)
    )
