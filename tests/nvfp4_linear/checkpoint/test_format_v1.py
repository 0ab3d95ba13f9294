"""A checkpoint from the first release must load for ever."""

import hashlib
import json

import torch
from safetensors.torch import load_file

from nvfp4_linear import NVFP4Linear
from nvfp4_linear.checkpoint.config import CheckpointConfig
from nvfp4_linear.weight import STORED_NAMES
from tests.nvfp4_linear.support import DATA, assert_is_product, decode_by_hand, same_bits

FOLDER = DATA / "format_v1"
SHA256 = "7117b453ca98d389c376917119df4396097052da0e3e267cef4f222e37d03768"


def read_settings():
    config = json.loads((FOLDER / "config.json").read_text())
    return CheckpointConfig.from_json(config["quantization_config"])


def test_it_has_not_been_regenerated():
    assert hashlib.sha256((FOLDER / "model.safetensors").read_bytes()).hexdigest() == SHA256


def test_its_config_reads():
    settings = read_settings()
    assert settings.ignore == ["lm_head", "model.layers.0.self_attn.o_proj"]
    assert settings.in_features == {"model.layers.0.mlp.down_proj": 80}


def test_its_layers_load_run_and_save(device):
    tensors = load_file(FOLDER / "model.safetensors")
    names = [name.rpartition(".")[0] for name in tensors if name.endswith(".weight_scale")]
    assert len(names) == 6
    for name in names:
        state = {k.rpartition(".")[2]: v for k, v in tensors.items() if k.startswith(f"{name}.")}
        in_features = read_settings().in_features.get(name, 64)
        shape = in_features, len(state["weight"])
        layer = NVFP4Linear(*shape, "bias" in state, device, torch.bfloat16)
        layer.load_state_dict(state)

        expected = decode_by_hand(*(state[key] for key in STORED_NAMES))[:, :in_features]
        assert torch.equal(layer.dequantize().cpu(), expected)
        x = torch.randn(3, in_features, device=device, dtype=torch.bfloat16)
        assert_is_product(layer(x), x, layer)
        assert all(same_bits(tensor, state[key]) for key, tensor in layer.state_dict().items())
