"""Real kernels, broken on purpose, on the GPU: the self-check catches them and work goes on."""

import dataclasses
import logging

import pytest
import torch
from torch import nn

from nvfp4_linear import NVFP4Linear
from nvfp4_linear.backends import BACKENDS, kernel_cache, mma
from nvfp4_linear.backends.cuda.cost import CostModel
from nvfp4_linear.errors import KernelError
from tests.nvfp4_linear.support import assert_is_product

pytestmark = pytest.mark.nvidia

# What is replaced in the kernel's C, by what, and the verdict.
FAULTS = {
    "wrong": ("prmt.b32 %0, %0, %1, %2;", "prmt.b32 %0, %1, %0, %2;", "failed its self-check"),
    "deadlock": ("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];", "// %0", "deadlocked"),
    "no_compile": ("prmt.b32", "no.such.instruction", "could not compile"),
}


class BrokenBackend(mma.MMABackend):
    name = "broken"

    def __init__(self):
        one_tiling = dict([next(iter(mma.A16.costs.tilings.items()))])
        self.family = dataclasses.replace(mma.A16, costs=CostModel(one_tiling))

    def families(self, activations):
        return (self.family,)


@pytest.fixture
def broken_is_fastest():
    working = BACKENDS.copy()
    BACKENDS.clear()
    BACKENDS.update({"broken": BrokenBackend(), **working})
    yield
    del BACKENDS["broken"]


@pytest.mark.parametrize("right, wrong, verdict", FAULTS.values(), ids=FAULTS)
def test_the_next_backend_takes_over(right, wrong, verdict, request, monkeypatch, tmp_path, caplog):
    from nvfp4_linear.backends.mma import kernel

    linear = nn.Linear(200, 72, device="cuda", dtype=torch.bfloat16)
    usual = NVFP4Linear.from_linear(linear).backend
    request.getfixturevalue("broken_is_fastest")
    assert right in kernel.PRELUDE
    monkeypatch.setattr(kernel, "PRELUDE", kernel.PRELUDE.replace(right, wrong))
    monkeypatch.setenv(kernel_cache.CACHE_VARIABLE, str(tmp_path))

    layers = [NVFP4Linear.from_linear(linear) for _ in range(3)]
    [warning] = [record for record in caplog.records if record.levelno >= logging.WARNING]
    assert "broken failed" in warning.getMessage() and verdict in warning.getMessage()
    x = torch.randn(5, 200, device="cuda", dtype=torch.bfloat16)
    assert layers[0].backend == usual
    assert_is_product(layers[0](x), x, layers[0])
    with pytest.raises(KernelError, match=verdict):
        NVFP4Linear.from_linear(linear, backend="broken")
