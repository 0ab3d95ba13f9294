"""Measurements, and what is worked out from them."""

import statistics
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from weight_tools.benchmark.contenders import CUBLAS
from weight_tools.benchmark.shapes import Shape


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
        weights = rows * columns * (16 if name == CUBLAS else 4.5) / 8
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
