"""Which of a block's layers read the same input, in what order, and where their output lands.

All of it is learnt by watching the block run, so it holds for any architecture.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from nvfp4_linear.calibration.hooks import on_input, on_output
from nvfp4_linear.checkpoint.experts import expert_of
from nvfp4_linear.checkpoint.names import fused_group

OUTPUT = "."  # among the points of a block, all others of which are inputs of its modules


@dataclass
class Site:
    """Layers that read one input."""

    layers: list[str]
    # The point of the block at which they can take back drift: the first layer's input or, for a
    # layer that adds to the residual stream, that sum. None if tokens are routed to them, because
    # the original may route other tokens.
    point: str | None = None
    adds_to_residual: bool = False


class _Event(NamedTuple):
    point: str
    x: Tensor
    y: Tensor | None = None  # only for the event of a linear layer's return


def block_points(block: nn.Module, linears: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
    """The modules whose inputs are a block's points."""
    return {f".{name}": child for name, child in block.named_children()} | dict(linears)


def find_sites(
    block: nn.Module, linears: Mapping[str, nn.Module], residual: Tensor, run: Callable[[], Tensor]
) -> list[Site]:
    """The sites of all `linears`, in the order in which `run` takes `residual` through them."""
    events: list[_Event] = []
    with (
        on_input(block_points(block, linears), lambda n, x: events.append(_Event(n, x))),
        on_output(linears, lambda n, x, y: events.append(_Event(n, x, y.clone()))),
    ):
        events.append(_Event(OUTPUT, run()))

    calls = Counter(event.point for event in events if event.y is None)
    steady = {point for point, count in calls.items() if count == 1 and not expert_of(point)}
    events = [event for event in events if event.point in steady]
    sites: dict[int, Site] = {}  # by the identity of the input that they may share
    for at, (layer, x, y) in enumerate(events):
        if y is None:
            continue
        if id(x) in sites:
            sites[id(x)].layers.append(layer)
        elif landing := _landing(residual, y, events[at + 1 :]):
            sites[id(y)], residual = Site([layer], landing.point, adds_to_residual=True), landing.x
        else:
            sites[id(x)] = Site([layer], layer)

    routed: dict[str, Site] = {}
    for layer in linears:
        if layer not in steady:
            group = fused_group(layer) if expert_of(layer) else layer  # q and k may read apart
            routed.setdefault(group, Site([])).layers.append(layer)
    return [*sites.values(), *routed.values()]


def _landing(residual: Tensor, y: Tensor, later: list[_Event]) -> _Event | None:
    """The first point that holds `residual` + `y`."""
    if (y.shape, y.device) != (residual.shape, residual.device) or not y.any():
        return None
    total = residual + y
    for event in later:
        is_alike = (event.x.shape, event.x.dtype, event.x.device) == (
            y.shape,
            total.dtype,
            y.device,
        )
        if is_alike and torch.dist(event.x.float(), total.float()) <= 1e-3 * y.float().norm():
            return event
    return None
