"""NVFP4Linear on the mi300 backend, through its own host code, in the simulator."""

import logging
import pickle

import pytest
import torch
from torch import nn

from nvfp4_linear import NVFP4Linear, ops
from nvfp4_linear.backends import BACKENDS, choice, kernel_cache
from nvfp4_linear.backends.mi300 import compiler, hip, launch
from nvfp4_linear.backends.mi300.tiling import choose_tiling
from nvfp4_linear.errors import KernelError, NVFP4Error
from tests.nvfp4_linear.backends.mi300.cases import CPU, assert_is_product, random_weight
from tests.nvfp4_linear.support import same_bits, same_state

pytestmark = pytest.mark.usefixtures("simulator")


@pytest.mark.parametrize(
    "activations, tokens, kernels",
    [
        ("auto", 1, ["a16_16x16"]),
        ("auto", 32, ["a16_32x32"]),
        ("auto", 33, ["round_tokens", "fp8_64x64"]),
        ("auto", 130, ["round_tokens", "fp8_128x128"]),
        ("fp8", 1, ["round_tokens", "fp8_16x16"]),
        ("a16", 33, ["a16_64x32"]),
        ("a16", 130, ["a16_64x128"]),
    ],
)
def test_each_batch_gets_its_kernels(simulator, activations, tokens, kernels):
    weight, bias = random_weight(130, 200), torch.randn(130).bfloat16()
    layer = NVFP4Linear.from_weight(weight, bias, activations=activations)
    x = torch.randn(tokens, 200).bfloat16()
    simulator.launched.clear()
    y = layer(x).detach()
    assert layer.backend == "mi300"
    assert simulator.launched == [f"mi300_bfloat16_{name}" for name in kernels]
    assert_is_product(y, x, weight, bias, kernels[-1][:3])


@pytest.mark.parametrize(
    "tokens, rows, chosen",
    [
        (16, 4096, "fp8_16x16"),
        (17, 4096, "fp8_32x32"),
        (64, 4096, "fp8_32x32"),
        (64, 28672, "fp8_64x64"),
        (128, 1024, "fp8_32x32"),
        (128, 4096, "fp8_64x64"),
        (512, 4096, "fp8_64x64"),
        (513, 4096, "fp8_128x128"),
    ],
)
def test_a_small_product_is_spread_over_a_whole_mi300x(tokens, rows, chosen):
    assert str(choose_tiling("fp8", tokens, rows, 304, False)) == chosen


def test_gfx950_keeps_to_16_bits(simulator, monkeypatch):
    monkeypatch.setattr(choice, "architecture", lambda device: "gfx950")
    weight, x = random_weight(130, 200), torch.randn(130, 200).bfloat16()
    y = NVFP4Linear.from_weight(weight)(x).detach()
    assert simulator.launched[-1] == "mi300_gfx950_bfloat16_a16_64x128"
    assert_is_product(y, x, weight, None, "a16")


@pytest.mark.parametrize("activations", ["auto", "a16", "fp8"])
def test_batch_invariant_mode_gives_a_token_the_same_bits_in_any_batch(activations):
    weight, x = random_weight(24, 1200), torch.randn(140, 1200).half()
    prepared = BACKENDS["mi300"].prepare(weight)
    whole, *parts = (
        ops.linear(part, *prepared, None, 24, "mi300", True, activations)
        for part in (x, *x.split([1, 20, 119]))
    )
    assert same_bits(torch.cat(parts), whole)
    assert_is_product(whole, x, weight, None, "a16" if activations == "a16" else "fp8")


@pytest.mark.parametrize("activations", ["a16", "fp8"])
@pytest.mark.parametrize(
    "view",
    [lambda x: x[:, :72], lambda x: x[:, ::2], lambda x: x.flatten()[1:217].view(3, 72)],
    ids=["rows apart", "columns apart", "misaligned"],
)
def test_any_strides_and_a_float32_bias(activations, view):
    weight, bias = random_weight(7, 72), torch.randn(7).bfloat16().float()
    x = view(torch.randn(3, 144).bfloat16())
    y = NVFP4Linear.from_weight(weight, bias, activations=activations)(x).detach()
    assert_is_product(y, x, weight, bias, activations)


def test_float32_is_multiplied_as_bfloat16():
    layer, x = NVFP4Linear.from_linear(nn.Linear(72, 12)), torch.randn(2, 3, 72)
    assert same_bits(layer(x), layer(x.bfloat16()).float())


def test_a_layer_survives_casts_pickles_and_state_dicts():
    linear, x = nn.Linear(200, 40, dtype=torch.float16), torch.randn(40, 200).half()
    layer, loaded = NVFP4Linear.from_linear(linear), NVFP4Linear(200, 40, dtype=torch.float16)
    assert same_state(layer, NVFP4Linear.from_linear(linear, backend="reference"))
    loaded.load_state_dict(layer.state_dict())
    for other in (loaded, pickle.loads(pickle.dumps(layer)).float().half()):
        assert other.backend == "mi300"
        assert same_bits(other(x), layer(x))


def test_fp4_is_refused():
    with pytest.raises(NVFP4Error, match="mi300 has no fp4 activations"):
        BACKENDS["mi300"].warm_up(CPU, torch.bfloat16, "fp4")


def test_warm_up_runs_every_kernel_that_it_lists(simulator, monkeypatch):
    monkeypatch.setattr("nvfp4_linear.backends.mi300.kernels_for", launch.kernels_for.__wrapped__)
    BACKENDS["mi300"].warm_up(CPU, torch.float32, "fp8")
    listed = BACKENDS["mi300"].kernel_specs("gfx942", torch.float32, "fp8")
    assert set(simulator.launched) == {spec.name for spec in listed}


@pytest.fixture
def miscompile(monkeypatch, tmp_path):
    """Change the source of one bfloat16 kernel, and start afresh."""

    def miscompile(kernel, right, wrong):
        sources = compiler.hip_sources("bfloat16")
        assert right in sources[kernel]
        changed = sources | {kernel: sources[kernel].replace(right, wrong)}
        monkeypatch.setattr(compiler, "hip_sources", lambda _: changed)
        monkeypatch.setenv(kernel_cache.CACHE_VARIABLE, str(tmp_path))
        monkeypatch.setattr(choice, "_failure", choice._failure.__wrapped__)
        monkeypatch.setattr(
            "nvfp4_linear.backends.mi300.kernels_for", launch.kernels_for.__wrapped__
        )

    return miscompile


@pytest.mark.parametrize(
    "kernel, right, wrong, cause",
    [
        ("a16_64x128", "__builtin_amdgcn_s_barrier();", "", "64x128 failed its self-check"),
        ("a16_16x16", "(end - 1)", "end", "an access was out of bounds"),
    ],
    ids=["no barrier", "no clamp"],
)
def test_a_broken_kernel_is_caught_and_the_layer_goes_on(
    miscompile, caplog, kernel, right, wrong, cause
):
    miscompile(kernel, right, wrong)
    with caplog.at_level(logging.WARNING):
        layer = NVFP4Linear(64, 8, activations="a16")
    assert layer.backend == "reference"
    assert cause in caplog.text


def test_a_pytorch_without_hip_is_named():
    with pytest.raises(KernelError, match="Install its build for ROCm"):
        hip.declare(hip.ctypes.CDLL("libm.so.6"))
