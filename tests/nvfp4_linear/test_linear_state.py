"""NVFP4Linear as a module: casts, moves, copies and checkpoints."""

import copy
import io
import pickle

import pytest
import torch
from safetensors.torch import load_file, load_model, save_file, save_model
from torch import nn

from nvfp4_linear import NVFP4Error, NVFP4Linear
from nvfp4_linear.quantize import quantize
from tests.nvfp4_linear.support import assert_is_product, random_layer, same_bits, same_state


@pytest.fixture
def layer(device):
    return random_layer(72, 40, device)


@pytest.fixture
def blank(device):
    return NVFP4Linear(72, 40, device=device, dtype=torch.bfloat16)


@pytest.fixture
def x(device):
    return torch.randn(5, 72, device=device, dtype=torch.bfloat16)


def test_a_new_layer_gives_zeros(blank, x):
    assert not blank(x).any()


def test_the_weights_are_held_once_at_four_and_a_half_bits(device):
    layer = random_layer(512, 256, device, bias=False)
    held = [*layer.buffers(), *(v for v in vars(layer).values() if torch.is_tensor(v))]
    assert sum(tensor.untyped_storage().nbytes() for tensor in held) == 512 * 256 * 4.5 / 8 + 4
    assert not list(layer.parameters())


@pytest.mark.parametrize(
    ("cast", "dtype"),
    [
        (nn.Module.half, torch.float16),
        (nn.Module.float, torch.float32),
        (nn.Module.bfloat16, torch.bfloat16),
        (lambda model: model.to(torch.float16), torch.float16),
        (lambda model: model.type(torch.float16), torch.float16),
    ],
)
def test_a_cast_changes_only_the_bias(layer, x, cast, dtype):
    before = layer.dequantize()
    cast(nn.Sequential(layer))
    assert (layer.bias.dtype, layer.weight_scale_2.dtype) == (dtype, torch.float32)
    assert same_bits(layer.dequantize(), before)
    assert_is_product(layer(x.to(dtype)), x.to(dtype), layer)


def test_a_move_changes_the_backend_and_no_value(device, x):
    original = random_layer(72, 40, "cpu")
    moved = copy.deepcopy(original).to(device, torch.bfloat16)
    assert moved.backend == NVFP4Linear(72, 40, device=device).backend
    assert same_state(moved, original)
    assert_is_product(moved(x), x, moved)
    assert moved.cpu().backend == "reference"
    assert same_bits(moved(x.cpu()), original(x.cpu()))


def test_a_named_backend_survives_a_move(device):
    assert NVFP4Linear(64, 8, backend="reference").to(device).backend == "reference"


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_a_copy_is_equal_and_independent(layer, blank, x, clone):
    twin, expected = clone(layer), layer(x)
    layer.load_state_dict(blank.state_dict())
    assert twin.backend == layer.backend
    assert same_bits(twin(x), expected)


def test_a_pickle_loads_on_a_machine_without_the_gpu(layer):
    torch.save(layer, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=False)
    assert loaded.backend == "reference"
    assert same_state(loaded, layer)


def test_the_state_dict_is_the_stored_format_whatever_the_backend(device):
    stored = quantize(torch.randn(40, 72)).to_stored()
    state = NVFP4Linear.from_packed(**stored, in_features=72).to(device).state_dict()
    assert state.keys() == stored.keys()
    assert all(same_bits(state[name], stored[name]) for name in stored)


def test_a_round_trip_through_safetensors(layer, blank, x, tmp_path):
    save_file(nn.Sequential(layer).state_dict(), tmp_path / "layer.safetensors")
    nn.Sequential(blank).load_state_dict(load_file(tmp_path / "layer.safetensors"))
    assert same_bits(blank(x), layer(x))


def test_a_round_trip_through_save_model(layer, blank, tmp_path):
    save_model(layer, str(tmp_path / "layer.safetensors"))
    load_model(blank, tmp_path / "layer.safetensors")
    assert same_state(blank, layer)


def test_loading_copies_into_the_buffers_that_are_there(layer, blank, x):
    addresses = [buffer.data_ptr() for buffer in blank.buffers()]
    state = copy.deepcopy(layer).state_dict()
    blank.load_state_dict(state)
    state["weight"].zero_()
    assert [buffer.data_ptr() for buffer in blank.buffers()] == addresses
    assert same_bits(blank(x), layer(x))


@pytest.mark.parametrize("order", [list, reversed])
def test_a_layer_split_over_shards_loads_in_any_order(layer, blank, order):
    for name, tensor in order(layer.state_dict().items()):
        blank.load_state_dict({name: tensor}, strict=False)
    assert same_state(blank, layer)


def test_a_meta_layer_loads_by_assignment_or_after_to_empty(layer, device, x):
    assigned, emptied = (NVFP4Linear(72, 40, device="meta", dtype=x.dtype) for _ in range(2))
    with pytest.raises(RuntimeError, match="assign=True"):
        assigned.load_state_dict(layer.state_dict())
    assigned.load_state_dict(layer.state_dict(), assign=True)
    emptied.to_empty(device=device).load_state_dict(layer.state_dict())
    assert same_bits(assigned(x), layer(x))
    assert same_bits(emptied(x), layer(x))


def test_an_input_scale_is_accepted_and_other_extras_are_not(layer, blank):
    blank.load_state_dict(layer.state_dict() | {"input_scale": torch.tensor(0.5)})
    assert same_state(blank, layer)
    with pytest.raises(RuntimeError, match=r"Unexpected key.*zero_point"):
        blank.load_state_dict(layer.state_dict() | {"zero_point": torch.tensor(0.5)})


@pytest.mark.parametrize("name", ["weight", "weight_scale", "weight_scale_2", "bias"])
def test_a_missing_tensor_is_refused_by_name(layer, blank, name):
    state = nn.Sequential(layer).state_dict()
    del state[f"0.{name}"]
    with pytest.raises(RuntimeError, match=f'Missing key.*"0.{name}"'):
        nn.Sequential(blank).load_state_dict(state)


def test_a_damaged_scale_is_refused_by_name_and_nothing_is_loaded(layer, blank, x):
    state = nn.Sequential(layer).state_dict()
    state["0.weight_scale"].view(torch.uint8)[3, 1] = 0x7F
    with pytest.raises(RuntimeError, match=r"0\.weight_scale holds the byte 0x7f"):
        nn.Sequential(blank).load_state_dict(state)
    assert not blank(x).any()


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: nn.Linear(72, 40), "weight is float32"),
        (lambda: random_layer(72, 41, "cpu"), "41 rows"),
        (lambda: random_layer(200, 40, "cpu"), "holds 256 columns"),
        (lambda: random_layer(73, 40, "cpu"), "values beyond column 72"),
    ],
)
def test_the_state_of_a_different_layer_is_refused(blank, other, message):
    with pytest.raises(RuntimeError, match=message):
        blank.load_state_dict(other().state_dict())


def test_from_packed_copies_its_arguments(layer, x):
    state = copy.deepcopy(layer).state_dict()
    twin = NVFP4Linear.from_packed(**state, in_features=72)
    for tensor in state.values():
        tensor.view(-1).view(torch.uint8).zero_()
    assert same_bits(twin(x), layer(x))


def test_from_packed_refuses_a_wrong_bias_or_width(layer):
    state = layer.state_dict()
    with pytest.raises(NVFP4Error, match="expected 40 floats"):
        NVFP4Linear.from_packed(**state | {"bias": torch.zeros(1)}, in_features=72)
    with pytest.raises(NVFP4Error, match="values beyond column 70"):
        NVFP4Linear.from_packed(**state, in_features=70)
