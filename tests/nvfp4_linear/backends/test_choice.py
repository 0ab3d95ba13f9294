"""The choice of a backend, and the fall back from one that fails its self-check."""

import logging

import pytest
import torch
from torch import nn

from nvfp4_linear import NVFP4Linear
from nvfp4_linear.backends import BACKENDS, choice, choose_backend
from nvfp4_linear.backends.choice import objection
from nvfp4_linear.backends.selfcheck import Trial
from nvfp4_linear.errors import CompileError, KernelError, NVFP4Error
from nvfp4_linear.weight import Prepared
from tests.nvfp4_linear.backends.support import Toy, register
from tests.nvfp4_linear.support import assert_is_product, same_bits, same_state

CPU = torch.device("cpu")
BF16, FP16 = torch.bfloat16, torch.float16


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize(
    "arch, activations, expected",
    [
        ("sm_75", "auto", "reference"),
        ("sm_80", "auto", "mma"),
        ("sm_86", "fp8", "reference"),
        ("sm_89", "fp8", "mma"),
        ("sm_90a", "auto", "hopper"),
        ("sm_90a", "fp8", "hopper"),
        ("sm_100a", "auto", "sm100"),
        ("sm_100a", "a16", "mma"),
        ("sm_103a", "fp4", "sm100"),
        ("sm_110a", "auto", "sm100"),
        ("sm_120a", "auto", "sm120"),
        ("sm_120a", "fp8", "sm120"),
        ("sm_121a", "fp4", "sm120"),
        ("gfx90a", "auto", "reference"),
        ("gfx942", "auto", "mi300"),
        ("gfx942", "fp4", "reference"),
        ("gfx950", "auto", "mi350"),
        ("gfx950", "fp8", "reference"),
    ],
)
def test_each_chip_gets_its_backend(monkeypatch, arch, activations, expected):
    monkeypatch.setattr(choice, "architecture", lambda device: arch)
    chosen = choose_backend(torch.device("cuda"), activations=activations)
    assert (chosen.backend.name, chosen.is_fallback) == (expected, expected == "reference")


def test_a_sound_backend_is_checked_once_and_without_a_warning(monkeypatch, caplog):
    register(monkeypatch, toy := Toy("fast"))
    assert [NVFP4Linear(64, 8).backend for _ in range(3)] == ["fast"] * 3
    assert toy.checks == [(BF16, "auto")]
    assert not warnings(caplog)


def test_a_broken_backend_gives_way_to_the_next_with_one_warning(monkeypatch, caplog):
    register(monkeypatch, broken := Toy("fast", broken=[BF16]), Toy("slower"))
    linear, x = nn.Linear(72, 8, dtype=BF16), torch.randn(3, 72, dtype=BF16)
    layers = [NVFP4Linear.from_linear(linear) for _ in range(3)]
    assert [layer.backend for layer in layers] == ["slower"] * 3
    assert same_bits(layers[0](x), NVFP4Linear.from_linear(linear, backend="reference")(x))
    assert len(broken.checks) == 1
    [warning] = warnings(caplog)
    assert "uses the slower backend" in warning
    assert "fast failed: The kernel fast_kernel failed its self-check" in warning


def test_the_warning_gives_every_failure(monkeypatch, caplog):
    def warm_up(*_):
        raise CompileError("There is no compiler.")

    register(monkeypatch, unbuilt := Toy("fast"), Toy("slower", broken=[BF16]))
    monkeypatch.setattr(unbuilt, "warm_up", warm_up)
    assert NVFP4Linear(64, 8).backend == "reference"
    [warning] = warnings(caplog)
    assert "fast failed: There is no compiler. slower failed: The kernel" in warning


def test_a_named_backend_fails_loudly(monkeypatch):
    register(monkeypatch, Toy("fast", broken=[BF16]))
    with pytest.raises(KernelError, match=r"backend='fast' cannot run: .* self-check.* doctor"):
        NVFP4Linear(64, 8, backend="fast")
    with pytest.raises(NVFP4Error, match="fast has no fp4 activations"):
        NVFP4Linear(64, 8, backend="fast", activations="fp4")
    with pytest.raises(NVFP4Error, match=r"hopper needs .*, and the device is cpu"):
        NVFP4Linear(64, 8, backend="hopper")


def test_a_layer_goes_on_when_a_second_dtype_fails_late(monkeypatch, caplog):
    register(monkeypatch, Toy("fast", broken=[FP16]))
    linear, x = nn.Linear(72, 8, bias=False, dtype=BF16), torch.randn(3, 72, dtype=FP16)
    layers = [NVFP4Linear.from_linear(linear) for _ in range(2)]
    assert not warnings(caplog)
    for layer in layers:
        assert layer.backend == "fast"
        y = layer(x)
        assert layer.backend == "reference"
        assert_is_product(y, x, layer)
        assert same_state(layer, NVFP4Linear.from_linear(linear, backend="reference"))
    [warning] = warnings(caplog)
    assert "failed its self-check" in warning


def test_a_named_backend_fails_loudly_on_a_second_dtype(monkeypatch):
    register(monkeypatch, Toy("fast", broken=[FP16]))
    layer = NVFP4Linear(64, 8, bias=False, backend="fast")
    with pytest.raises(KernelError, match="backend='fast' cannot run"):
        layer(torch.zeros(1, 64, dtype=FP16))
    assert not layer(torch.ones(1, 64, dtype=BF16)).any()


@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_90a", "sm_100a", "sm_120a", "gfx942"])
@pytest.mark.parametrize("precision", ["auto", "fp4"])
def test_the_search_changes_fp4s_quantizer_and_nothing_else(arch, precision):
    for backend in BACKENDS.values():
        cause = objection(backend, arch, precision)
        assert objection(backend, arch, f"{precision}-search") == cause
        if not cause:
            plain, searched = (
                [spec.name for spec in backend.kernel_specs(arch, BF16, setting)]
                for setting in (precision, f"{precision}-search")
            )
            assert [name.replace("_rtn", "_four_or_six") for name in plain] == searched
            assert (plain != searched) == (backend.name in ("sm100", "sm120"))


def test_a_bug_in_a_backend_is_not_hidden(monkeypatch):
    register(monkeypatch, toy := Toy("fast"))
    monkeypatch.setattr(toy, "warm_up", None)
    with pytest.raises(TypeError):
        NVFP4Linear(64, 8)


@pytest.mark.parametrize("activations", BACKENDS["reference"].precisions)
@pytest.mark.parametrize("wrong", [torch.nan, torch.inf, 99.0])
def test_a_trial_notices_one_wrong_output(activations, wrong):
    trial = Trial.of((5, 24, 200), CPU, BF16, activations)
    y = trial.expected.to(BF16)
    trial.judge("kernel", y)
    y[3, 17] = wrong
    with pytest.raises(KernelError, match=r"1 of 120 outputs .* at token 3, row 17"):
        trial.judge("kernel", y)


@pytest.mark.parametrize("activations", ["a16", "fp4"])
def test_a_trial_notices_a_chip_that_flushes_subnormal_scales(activations):
    trial, reference = Trial.of((5, 24, 200), CPU, BF16, activations), BACKENDS["reference"]
    codes, scales, global_scale = reference.prepare(trial.weight)
    flushed = Prepared(codes, scales.where(scales > 7, 0), global_scale)
    with pytest.raises(KernelError, match="failed its self-check"):
        trial.judge(
            "kernel", reference.linear(trial.x, flushed, trial.bias, 24, False, activations)
        )
