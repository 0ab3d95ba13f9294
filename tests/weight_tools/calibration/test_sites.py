import pytest
import torch

from nvfp4_linear.calibration.sites import OUTPUT, find_sites
from tests.weight_tools.tiny import open_model, write_tiny
from weight_tools.calibration.blockwise import Streamer

QKV, GATE_UP = "q_proj k_proj v_proj", "gate_proj up_proj"
MIDDLE = ".post_attention_layernorm"


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        (
            "llama",
            [(QKV, "input"), ("o_proj", MIDDLE), (GATE_UP, "input"), ("down_proj", OUTPUT)],
        ),
        ("gemma3_text", [(names, "input") for names in (QKV, "o_proj", GATE_UP, "down_proj")]),
        ("mixtral", [(QKV, "input"), ("o_proj", MIDDLE), *[("w1 w3", None), ("w2", None)] * 4]),
    ],
)
def test_sites(tmp_path, family, expected):
    streamer = Streamer(model := open_model(write_tiny(tmp_path, family)))
    [batch] = streamer.start(torch.randint(64, (2, 16)))
    with model.loaded(0):
        sites = find_sites(
            model.blocks[0], model.linears(0), batch.hidden, lambda: streamer.output(0, batch)
        )
    leaves = [" ".join(layer.rpartition(".")[2] for layer in site.layers) for site in sites]
    points = ["input" if site.point == site.layers[0] else site.point for site in sites]
    assert list(zip(leaves, points, strict=True)) == expected
    assert [site.adds_to_residual for site in sites] == [p in (MIDDLE, OUTPUT) for p in points]
