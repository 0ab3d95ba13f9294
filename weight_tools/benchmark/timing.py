"""Time layers as a served model runs them: from a CUDA graph, with weights that are not in L2."""

import itertools
import statistics
from collections.abc import Sequence

import torch
from torch import Tensor

from weight_tools.benchmark.contenders import Layer
from weight_tools.benchmark.shapes import Shape

_MAX_COPIES = 256


def copies_needed(shape: Shape) -> int:
    """How many copies of an NVFP4 weight fill L2 four times over."""
    l2_bytes = torch.cuda.get_device_properties().L2_cache_size
    return min(4 * l2_bytes * 16 // (shape.rows * shape.columns * 9) + 1, _MAX_COPIES)


class Replay:
    """A CUDA graph that calls `layers` in turn on `x`. Each must have run before."""

    def __init__(self, layers: Sequence[Layer], x: Tensor) -> None:
        self.calls = max(len(layers), 16 if len(x) <= 512 else 4)
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            for layer in itertools.islice(itertools.cycle(layers), self.calls):
                layer(x)

    def microseconds(self, repeats: int = 3) -> float:
        """The median time of one call."""
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
        for mark in marks:  # the first replay keeps the GPU busy while the others are queued
            self.graph.replay()
            mark.record()
        marks[-1].synchronize()
        milliseconds = statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(marks))
        return milliseconds * 1e3 / self.calls


def race(replays: dict[str, Replay]) -> dict[str, float]:
    """Microseconds a call. Each takes a turn in each place, since a hot GPU slows down."""
    names = list(replays)
    times: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(len(names)):
        for name in names[turn:] + names[:turn]:
            times[name].append(replays[name].microseconds())
    return {name: statistics.median(values) for name, values in times.items()}
