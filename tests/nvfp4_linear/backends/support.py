"""Backends for the CPU that check themselves as a GPU's do, and can be broken on purpose."""

from pathlib import Path

import torch

from nvfp4_linear.backends import BACKENDS, Prepared
from nvfp4_linear.backends.kernel_cache import KernelSpec
from nvfp4_linear.backends.reference import ReferenceBackend
from nvfp4_linear.backends.selfcheck import Trial


class Toy(ReferenceBackend):
    """Holds its rows in reverse. In the `broken` dtypes, it leaves out the last column."""

    summary = "a toy"
    needs = "a CPU"
    precisions = ("a16", "fp8")

    def __init__(self, name, broken=()):
        self.name, self.broken, self.checks = name, broken, []

    def runs_on(self, arch):
        return arch == "cpu"

    def prepare(self, weight):
        return Prepared(weight.codes.flip(0), weight.scales.flip(0), weight.global_scale)

    def restore(self, prepared, out_features, in_features):
        codes, scales, scale = prepared
        upright = Prepared(codes.flip(0), scales.flip(0), scale)
        return super().restore(upright, out_features, in_features)

    def linear(self, x, prepared, bias, out_features, batch_invariant, activations="auto"):
        if (x.dtype, activations) not in self.checks or x.dtype in self.broken:
            self.warm_up(x.device, x.dtype, activations)
        return self._multiply(x, prepared, bias, out_features, activations)

    def kernel_specs(self, arch, dtype, activations):
        return [KernelSpec(self.name, Path(__file__).parent, list)]

    def warm_up(self, device, dtype, activations="auto"):
        self.checks.append((dtype, activations))
        trial = Trial.of((5, 24, 200), device, dtype, activations)
        y = self._multiply(trial.x, self.prepare(trial.weight), trial.bias, 24, activations)
        trial.judge(f"{self.name}_kernel", y)

    def _multiply(self, x, prepared, bias, out_features, activations):
        if x.dtype in self.broken:
            x = torch.cat([x[:, :-1], torch.zeros_like(x[:, -1:])], dim=1)
        return super().linear(x, prepared, bias, out_features, False, activations)


def register(monkeypatch, *backends):
    """Put `backends` just before the reference, until the test ends."""
    reference = BACKENDS["reference"]
    monkeypatch.delitem(BACKENDS, "reference")
    for backend in (*backends, reference):
        monkeypatch.setitem(BACKENDS, backend.name, backend)
