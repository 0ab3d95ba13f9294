import pytest
import torch
from safetensors.torch import load_file

from nvfp4_linear import NVFP4Error
from nvfp4_linear.quantize import quantize
from nvfp4_linear.weight import STORED_NAMES, NVFP4Weight
from tests.nvfp4_linear.support import DATA, decode_by_hand, every_scale_with_every_code


@pytest.fixture
def stored():
    return quantize(torch.randn(6, 128)).to_stored()


def test_modelopt_layers_decode_to_modelopts_own_weights(device):
    tensors = load_file(DATA / "modelopt_layers.safetensors", device=device)
    layers = [name.removesuffix(".expected") for name in tensors if name.endswith(".expected")]
    assert len(layers) == 7
    for layer in layers:
        weight = NVFP4Weight.from_stored(*(tensors[f"{layer}.{name}"] for name in STORED_NAMES))
        # ModelOpt multiplies the two scales first: two roundings, against our one.
        rtol = 1.5 * torch.finfo(torch.float32).eps
        expected = tensors[f"{layer}.expected"]
        torch.testing.assert_close(weight.dequantize(), expected, rtol=rtol, atol=0)


def test_every_scale_byte_with_every_code_decodes_exactly(device):
    stored = every_scale_with_every_code()
    weight = NVFP4Weight.from_stored(*stored).to(device)
    assert torch.equal(weight.dequantize().cpu(), decode_by_hand(*stored))


def test_the_stored_form_is_the_documented_one():
    weight = quantize(torch.randn(3, 72))
    stored = weight.to_stored()
    assert {name: (tensor.dtype, tensor.shape) for name, tensor in stored.items()} == {
        "weight": (torch.uint8, (3, 64)),
        "weight_scale": (torch.uint32, (3, 2)),
        "weight_scale_2": (torch.float32, ()),
    }
    by_hand = decode_by_hand(**stored)
    assert torch.equal(by_hand[:, :72], weight.dequantize())
    assert not stored["weight"][:, 36:].any()
    assert not weight.scales[:, 5:].any()


def test_a_shard_may_end_at_any_multiple_of_16_columns():
    whole = quantize(torch.randn(6, 192))
    shard = NVFP4Weight.from_stored(whole.codes[:, 24:64], whole.scales[:, 3:8], whole.global_scale)
    assert torch.equal(shard.dequantize(), whole.dequantize()[:, 48:128])


def test_fused_parts_keep_their_own_global_scales(stored):
    ratios = torch.tensor([1.0, 1, 2, 2, 4, 4])
    expected = NVFP4Weight.from_stored(**stored).dequantize() * ratios[:, None]
    stored["weight_scale_2"] = stored["weight_scale_2"] * ratios
    fused = NVFP4Weight.from_stored(**stored)
    assert torch.equal(fused.dequantize(), expected)
    assert torch.equal(fused.rows(slice(1, 5)).dequantize(), expected[1:5])


@pytest.mark.parametrize("byte", [0x7F, 0x80, 0xB8, 0xFF])
def test_a_nan_or_negative_scale_byte_is_refused_by_name(stored, byte):
    stored["weight_scale"].view(torch.uint8)[4, 5] = byte
    with pytest.raises(NVFP4Error, match=rf"fc\.weight_scale .*{byte:#04x} at row 4, block 5"):
        NVFP4Weight.from_stored(**stored, prefix="fc.")


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -1.0, 0.0])
def test_a_damaged_global_scale_is_refused_by_name(stored, value):
    stored["weight_scale_2"] = torch.tensor(value)
    with pytest.raises(NVFP4Error, match=rf"fc\.weight_scale_2 is {value}"):
        NVFP4Weight.from_stored(**stored, prefix="fc.")


def test_a_matrix_of_zeros_may_have_a_global_scale_of_zero():
    stored = NVFP4Weight.zeros(2, 64).to_stored() | {"weight_scale_2": torch.tensor(0.0)}
    assert torch.equal(NVFP4Weight.from_stored(**stored).dequantize(), torch.zeros(2, 64))


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("weight", torch.zeros(6, 64, dtype=torch.bfloat16)),
        ("weight", torch.zeros(6, 63, dtype=torch.uint8)),
        ("weight", torch.zeros(384, dtype=torch.uint8)),
        ("weight_scale", torch.zeros(6, 2)),
        ("weight_scale", torch.zeros(2, 6, dtype=torch.uint32)),
        ("weight_scale", torch.zeros(6, 8, dtype=torch.uint32)),
        ("weight_scale_2", torch.ones((), dtype=torch.float16)),
        ("weight_scale_2", torch.ones(2)),
    ],
)
def test_a_wrong_type_or_shape_is_refused_by_name(stored, name, tensor):
    with pytest.raises(NVFP4Error, match=rf"fc\.{name} is .*expected"):
        NVFP4Weight.from_stored(**stored | {name: tensor}, prefix="fc.")


@pytest.mark.parametrize("in_features", [-1, 64, 129])
def test_in_features_must_fit_the_stored_columns(stored, in_features):
    with pytest.raises(NVFP4Error, match="holds 128 columns"):
        NVFP4Weight.from_stored(**stored, in_features=in_features)
