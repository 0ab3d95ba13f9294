"""Check every contender on a shape, then time them.

Layers run as in a served model: from a CUDA graph, with weights that are not in L2.
"""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nvfp4_linear.backends import check_settings, choose_backend
from nvfp4_linear.backends.reference import rounded_tokens, rounded_weight
from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.quantize import quantize
from weight_tools import package_version
from weight_tools.gpu.contenders import CUBLAS, W8A8, Layer, contenders
from weight_tools.gpu.shapes import Shape

TOLERANCE = 2**-7  # relative error: a bfloat16 rounding of the weights and one of the output
W8A8_TOLERANCE = 2**-4  # it rounds both operands in its own way
_MAX_COPIES = 256


class Measurement(NamedTuple):
    shape: Shape
    tokens: int
    microseconds: dict[str, float]  # by contender

    def teraflops(self, name: str) -> float:
        return (
            2 * self.tokens * self.shape.rows * self.shape.columns / self.microseconds[name] / 1e6
        )

    def gigabytes_per_second(self, name: str) -> float:
        """Counting the weights, the input and the output once each."""
        rows, columns = self.shape
        weights = rows * columns * {CUBLAS: 16, W8A8: 8}.get(name, 4.5) / 8
        return (weights + 2 * self.tokens * (rows + columns)) / self.microseconds[name] / 1e3

    def records(self) -> list[dict[str, Any]]:
        return [
            {
                "shape": str(self.shape),
                "tokens": self.tokens,
                "kernel": name,
                "microseconds": round(time, 2),
                "teraflops": round(self.teraflops(name), 1),
                "gigabytes_per_second": round(self.gigabytes_per_second(name)),
            }
            for name, time in self.microseconds.items()
        ]


def speed_ups(measurements: Iterable[Measurement]) -> dict[str, dict[int, float]]:
    """Over cuBLAS, by contender and token count: the geometric mean of the shapes."""
    ratios: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for _, tokens, times in measurements:
        for name, time in times.items():
            if name != CUBLAS:
                ratios[name][tokens].append(times[CUBLAS] / time)
    return {
        name: {tokens: statistics.geometric_mean(values) for tokens, values in by_tokens.items()}
        for name, by_tokens in ratios.items()
    }


def summarize(measurements: Sequence[Measurement]) -> dict[str, Any]:
    records = [record for measurement in measurements for record in measurement.records()]
    return {"results": records, "speed_ups": speed_ups(measurements)}


def describe_machine(backend: str, activations: str) -> dict[str, str]:
    check_settings(backend, activations)
    if not torch.cuda.is_available():
        raise NVFP4Error("bench times GPU kernels, and PyTorch finds no GPU. Run it where one is.")
    chosen = choose_backend(torch.device("cuda"), backend, activations, torch.bfloat16).backend
    machine = {
        "gpu": torch.cuda.get_device_name(),
        "backend": chosen.name,
        "activations": activations,
    }
    for package in ("nvfp4-tl", "torch", "tilelang", "humming-kernels"):
        if version := package_version(package):
            machine[package] = version
    return machine


def measure(
    shape: Shape, token_counts: Sequence[int], backend: str, activations: str
) -> Iterator[Measurement]:
    """Gaussian weights and bfloat16 activations: zeros would draw less power and run faster."""
    torch.manual_seed(0)
    weight = quantize(torch.randn(shape, device="cuda", dtype=torch.bfloat16) * 0.02, "rtn")
    chosen = contenders(shape, backend, activations)
    layers = {
        name: [c.make(weight) for _ in range(copies_needed(shape))] for name, c in chosen.items()
    }
    precisions = {precision for contender in chosen.values() for precision in contender.precisions}
    for tokens in token_counts:
        with torch.inference_mode():
            x = torch.randn(tokens, shape.columns, device="cuda", dtype=torch.bfloat16)
            products = {p: rounded_tokens(x, p) @ rounded_weight(weight, p).T for p in precisions}
            replays = {}
            for name, (_, own, takes_fp8) in chosen.items():
                given, allowed = (
                    x.to(torch.float8_e4m3fn) if takes_fp8 else x,
                    [products[p] for p in own],
                )
                label = f"{name} at {shape} with {tokens} tokens"
                for layer in layers[name]:
                    check(layer(given), allowed, label, W8A8_TOLERANCE if takes_fp8 else TOLERANCE)
                replays[name] = Replay(layers[name], given)
            times = race(replays)
        yield Measurement(shape, tokens, times)


def check(y: Tensor, products: Sequence[Tensor], label: str, tolerance: float = TOLERANCE) -> None:
    """`y` must be one of `products`: a backend may choose its precision by the token count."""
    error = min(float((y - product).norm() / product.norm()) for product in products)
    if not error <= tolerance:
        raise NVFP4Error(
            f"{label} is wrong: its relative error is {error:.3g}, and {tolerance:.3g} is allowed. "
            "It was not timed. Please report this."
        )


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
