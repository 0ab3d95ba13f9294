"""NVFP4Linear as a function: what it computes, for every input that nn.Linear takes."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from nvfp4_linear import NVFP4Error, NVFP4Linear
from nvfp4_linear.quantize import quantize
from tests.nvfp4_linear.support import (
    DTYPES,
    assert_is_product,
    decode_by_hand,
    every_scale_with_every_code,
    random_layer,
    same_bits,
)

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def test_the_backend_follows_the_device(device):
    layer = NVFP4Linear(64, 8, device=device)
    assert layer.backend == {"cpu": "reference", "cuda": "hopper"}[device]
    assert f"backend={layer.backend}" in repr(layer)


@each_dtype
@pytest.mark.parametrize("out_features", [4304, 160, 1])
@pytest.mark.parametrize("in_features", [2880, 576, 72, 5])
def test_awkward_sizes(device, dtype, in_features, out_features):
    layer = random_layer(in_features, out_features, device, dtype)
    x = torch.randn(3, in_features, device=device, dtype=dtype)
    assert_is_product(layer(x), x, layer)


@given(
    in_features=st.integers(1, 200),
    out_features=st.integers(1, 200),
    leading=st.lists(st.integers(0, 5), max_size=3),
    bias=st.booleans(),
    dtype=st.sampled_from(DTYPES),
)
def test_any_sizes_and_leading_shape(device, in_features, out_features, leading, bias, dtype):
    layer = random_layer(in_features, out_features, device, dtype, bias)
    x = torch.randn(*leading, in_features, device=device, dtype=dtype)
    y = layer(x)
    assert_is_product(y, x, layer)
    assert y.is_contiguous()


@each_dtype
@pytest.mark.parametrize("shape", [(0, 72), (2, 0, 72)])
def test_zero_tokens(device, dtype, shape):
    layer = random_layer(72, 24, device, dtype)
    x = torch.empty(shape, device=device, dtype=dtype)
    assert_is_product(layer(x), x, layer)


@pytest.mark.parametrize(("in_features", "out_features"), [(0, 8), (8, 0)])
def test_zero_features(device, in_features, out_features):
    layer = NVFP4Linear(in_features, out_features, device=device, dtype=torch.bfloat16)
    nn.init.normal_(layer.bias)
    x = torch.randn(3, in_features, device=device, dtype=torch.bfloat16)
    assert torch.equal(layer(x), layer.bias.expand(3, -1))


@each_dtype
@pytest.mark.parametrize(
    "view",
    [
        pytest.param(lambda x: x[..., :64].transpose(0, 1), id="leading sizes swapped"),
        pytest.param(lambda x: x[..., ::2], id="every other column"),
        pytest.param(lambda x: x[0, :, 1:65], id="unaligned rows"),
        pytest.param(lambda x: x.flatten()[1:193].view(3, 64), id="unaligned start"),
        pytest.param(lambda x: x.view(64, -1).T, id="column-major"),
        pytest.param(lambda x: x[0, 0, :64].expand(5, 64), id="broadcast"),
    ],
)
def test_any_strides(device, dtype, view):
    layer = random_layer(64, 40, device, dtype)
    x = view(torch.randn(3, 4, 128, device=device, dtype=dtype))
    assert_is_product(layer(x), x, layer)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_float32_bias_with_16_bit_input(device, dtype):
    layer = random_layer(72, 24, device, torch.float32)
    x = torch.randn(5, 72, device=device, dtype=dtype)
    assert_is_product(layer(x), x, layer)


@each_dtype
def test_every_scale_byte_with_every_code_multiplies_exactly(device, dtype):
    stored = every_scale_with_every_code()
    layer = NVFP4Linear.from_packed(*stored).to(device)
    y = layer(torch.eye(64, device=device, dtype=dtype))
    assert torch.equal(y.float().cpu().T, decode_by_hand(*stored))


def test_float16_sums_beyond_65504_are_scaled_before_they_are_rounded(device):
    linear = nn.Linear(1024, 8, bias=False, device=device)
    nn.init.constant_(linear.weight, 2**-8)  # held as 6 x 448 x a tiny global scale
    x = torch.full((2, 1024), 1000, device=device, dtype=torch.float16)
    assert NVFP4Linear.from_linear(linear)(x).unique().tolist() == [4000]


def test_fused_parts_keep_their_own_global_scales(device):
    stored = quantize(torch.randn(96, 64)).to_stored()
    ratios = torch.tensor([1.0, 2.0, 4.0]).repeat_interleave(32)
    expected = decode_by_hand(**stored) * ratios[:, None]
    stored["weight_scale_2"] = stored["weight_scale_2"] * ratios
    layer = NVFP4Linear.from_packed(**stored).to(device)
    assert torch.equal(layer.dequantize().cpu(), expected)
    x = torch.randn(5, 64, device=device, dtype=torch.bfloat16)
    assert_is_product(layer(x), x, layer)


@each_dtype
def test_nan_in_padding_rows_leaves_the_real_rows_alone(device, dtype):
    layer = random_layer(72, 40, device, dtype)
    x = torch.randn(8, 72, device=device, dtype=dtype)
    clean = layer(x)
    x[5:] = torch.nan
    assert same_bits(layer(x)[:5], clean[:5])


@each_dtype
def test_rows_of_very_different_sizes_are_each_accurate(device, dtype):
    layer = random_layer(576, 40, device, dtype, bias=False)
    sizes = torch.tensor([[100], [0.01], [0], [1]])
    x = (torch.randn(4, 576) * sizes).to(device, dtype)
    y = layer(x)
    assert_is_product(y, x, layer)
    assert not y[2].any()


def test_it_stays_close_to_the_linear_that_it_came_from(device):
    linear = nn.Linear(512, 256, device=device)
    nn.init.normal_(linear.weight)
    errors = {}
    for method in ("search", "rtn"):
        layer = NVFP4Linear.from_linear(linear, method)
        errors[method] = (layer.dequantize() - linear.weight).norm() / linear.weight.norm()
        assert torch.equal(layer.bias, linear.bias)
        assert layer.bias.data_ptr() != linear.bias.data_ptr()
    assert errors["search"] <= 0.082 < errors["rtn"] <= 0.096


def test_autocast_sets_the_output_type(device):
    layer = random_layer(72, 24, device, torch.float32)
    x = torch.randn(5, 72, device=device)
    with torch.autocast(device, torch.bfloat16):
        y = layer(x)
    assert_is_product(y, x.bfloat16(), layer)


@each_dtype
@pytest.mark.parametrize("leading", [(), (0,), (2, 3)])
def test_gradients_are_those_of_the_dequantized_linear(device, dtype, leading):
    layer = random_layer(72, 24, device, dtype)
    x = torch.randn(*leading, 72, device=device, dtype=dtype, requires_grad=True)
    # Few, small whole numbers: every sum below is then exact, in whatever order it is taken.
    picks = torch.randint(24, leading, device=device)
    grad_y = 2 * nn.functional.one_hot(picks, 24).to(dtype)
    dense = nn.functional.linear(x, layer.dequantize().to(dtype), layer.bias)
    expected = torch.autograd.grad(dense, (x, layer.bias), grad_y)
    actual = torch.autograd.grad(layer(x), (x, layer.bias), grad_y)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(), (3, 64), (3, 128), (0, 71)])
def test_an_input_of_the_wrong_width_is_refused(device, shape):
    with pytest.raises(NVFP4Error, match="in_features=72"):
        NVFP4Linear(72, 8, device=device)(torch.zeros(shape, device=device))


@pytest.mark.parametrize("dtype", [torch.float64, torch.int32], ids=str)
def test_an_input_of_another_type_is_refused(device, dtype):
    with pytest.raises(NVFP4Error, match=str(dtype)):
        NVFP4Linear(64, 8, device=device)(torch.zeros(1, 64, device=device, dtype=dtype))


@pytest.mark.hopper
def test_an_input_on_another_device_is_refused():
    with pytest.raises(NVFP4Error, match="input is on cpu"):
        NVFP4Linear(64, 8, device="cuda")(torch.zeros(1, 64))


def test_a_layer_that_was_never_loaded_is_refused():
    with pytest.raises(NVFP4Error, match="weight on meta"):
        NVFP4Linear(64, 8, device="meta")(torch.zeros(1, 64))


@pytest.mark.parametrize("setting", ["backend", "activations"])
def test_an_unknown_setting_is_refused(setting):
    with pytest.raises(NVFP4Error, match=f"{setting}='fastest'"):
        NVFP4Linear(64, 8, **{setting: "fastest"})
