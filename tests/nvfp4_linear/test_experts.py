import copy
import logging
import pickle

import pytest
import torch

from nvfp4_linear import Activation, NVFP4Error, NVFP4Experts, NVFP4Linear
from nvfp4_linear.backends.choice import announce
from tests.nvfp4_linear.moe.cases import activate_by_hand
from tests.nvfp4_linear.support import same_bits, same_state

COUNT, HIDDEN, INNER = 3, 72, 40


def random_experts(device="cpu", activation=Activation(), bias=True):  # noqa: B008
    up = torch.randn(COUNT, activation.parts * INNER, HIDDEN, device=device) / 8
    down = torch.randn(COUNT, HIDDEN, INNER, device=device) / 8
    biases = (torch.randn_like(matrix[..., 0]) if bias else None for matrix in (up, down))
    return NVFP4Experts.from_floats(up, down, *biases, activation=activation)


def random_inputs(device="cpu"):
    ids = torch.rand(2, 5, COUNT, device=device).topk(2).indices
    return torch.randn(2, 5, HIDDEN, device=device), ids, torch.rand(2, 5, 2, device=device)


@pytest.mark.parametrize("activation", [Activation(), Activation("relu2", gated=False)])
def test_it_is_its_stored_layers_run_singly(activation):
    layer, (x, ids, weights) = random_experts(activation=activation), random_inputs()
    state = layer.state_dict()

    def linear(expert, name, x):
        kinds = "weight", "weight_scale", "weight_scale_2", "bias"
        stored = [state.pop(f"{expert}.{name}.{kind}") for kind in kinds]
        assert stored[2].shape == ()
        return NVFP4Linear.from_packed(*stored, x.shape[-1])(x)

    expected = torch.zeros_like(x)
    for expert in range(COUNT):
        names = ["gate_proj", "up_proj"] if activation.gated else ["up_proj"]
        projected = torch.cat([linear(expert, name, x) for name in names], dim=-1)
        output = linear(expert, "down_proj", activate_by_hand(activation, projected))
        expected += (weights * (ids == expert)).sum(dim=-1, keepdim=True) * output
    assert not state
    torch.testing.assert_close(layer(x, ids, weights), expected)
    torch.testing.assert_close(layer(x[0, 0], ids[0, 0], weights[0, 0]), expected[0, 0])


def test_dequantize_is_near_the_original():
    up, down = torch.randn(COUNT, 2 * INNER, HIDDEN), torch.randn(COUNT, HIDDEN, INNER)
    layer = NVFP4Experts.from_floats(up, down)
    for rounded, original in zip(layer.dequantize(), (up, down), strict=True):
        assert (rounded - original).norm() < 0.1 * original.norm()


def test_state_survives_loading_copying_and_casts(device):
    layer, inputs = random_experts(device), random_inputs(device)
    state = layer.state_dict()
    in_halves = NVFP4Experts(COUNT, HIDDEN, INNER, bias=True, device=device)
    address = in_halves.up_weight.data_ptr()
    for half in (0, 1):
        in_halves.load_state_dict(dict(list(state.items())[half::2]), strict=False)
    assert in_halves.up_weight.data_ptr() == address
    assigned = NVFP4Experts(COUNT, HIDDEN, INNER, bias=True, device="meta")
    assigned.load_state_dict(state, assign=True)
    moved = copy.deepcopy(layer).cpu().to(device)
    for other in (in_halves, assigned, moved, pickle.loads(pickle.dumps(layer))):
        assert same_state(other, layer)
        assert same_bits(other(*inputs), layer(*inputs))
    before = layer.dequantize()
    assert all(map(same_bits, layer.half().dequantize(), before))
    assert layer.up_bias.dtype == torch.float16


def test_gate_and_up_keep_their_own_global_scales():
    layer = random_experts()
    state, (before, _) = layer.state_dict(), layer.dequantize()
    layer.load_state_dict(
        state | {"1.up_proj.weight_scale_2": 4 * state["1.up_proj.weight_scale_2"]}
    )
    before[1, INNER:] *= 4
    assert same_bits(layer.dequantize()[0], before)


def test_a_bad_state_is_refused_by_name_and_changes_nothing():
    layer = random_experts()
    state, before = random_experts().state_dict(), copy.deepcopy(layer)
    for key, tensor in [
        ("2.down_proj.weight_scale_2", torch.tensor(torch.nan)),
        ("1.gate_proj.weight", state["1.gate_proj.weight"].float()),
        ("0.up_proj.bias", torch.zeros(1)),
    ]:
        with pytest.raises(RuntimeError, match=key):
            layer.load_state_dict(state | {key: tensor})
        assert same_state(layer, before)
    state["3.up_proj.weight"] = state.pop("2.up_proj.weight")
    with pytest.raises(RuntimeError, match=r"(?s)Missing.*2\.up_proj.*Unexpected.*3\.up_proj"):
        layer.load_state_dict(state)


def test_wrong_shapes_are_refused():
    x, ids, weights = random_inputs()
    with pytest.raises(NVFP4Error, match="same tokens"):
        random_experts()(x, ids.view(5, 2, 2), weights)
    with pytest.raises(NVFP4Error, match=r"expected \[E, 2 I, H\]"):
        NVFP4Experts.from_floats(torch.ones(2, 16, 32), torch.ones(2, 32, 16))


def test_it_compiles_whole():
    layer, inputs = random_experts(), random_inputs()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    assert same_bits(compiled(*inputs), layer(*inputs))


def test_the_log_says_how_experts_run(caplog):
    announce.cache_clear()
    with caplog.at_level(logging.INFO, "nvfp4_linear"):
        random_experts()
    assert "reference backend" in caplog.text
    assert "one at a time" in caplog.text
