"""Kernels take their arguments by position, so the host must list them in the programs' order."""

from importlib import import_module

import pytest
import torch

from nvfp4_linear.backends.cuda import launch
from tests.nvfp4_linear.backends.cuda.cases import FAMILIES


def parameters(module, *form):
    function = import_module(f"nvfp4_linear.backends.{module}").program(*form, "bfloat16", "sm_90a")
    return [function.buffer_map.get(it, it).name for it in function.params]


@pytest.mark.parametrize("name", FAMILIES)
def test_the_options_are_the_last_parameters(name, monkeypatch):
    family, _ = FAMILIES[name]
    monkeypatch.setattr(launch, "load_kernels", lambda _: [])
    monkeypatch.setattr(launch.Kernels, "absent", lambda *_: None)
    kernels = family.kernels([], [], torch.device("cpu"), torch.bfloat16)
    names = parameters(family.module, next(iter(family.costs.tilings)))
    assert names[names.index("share") + 1 :] == list(kernels.options())
    if family.activations == "fp8":
        assert parameters(*family.helpers[0])[5:] == list(kernels._quantizer_options)
