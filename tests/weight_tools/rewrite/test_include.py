"""`weight_tools quantize --include`, and what an export says of its maker."""

import json

import pytest
import torch

from nvfp4_linear.quantize import quantize as quantize_matrix
from tests.weight_tools.support import (
    CONFIG,
    llama_tensors,
    read_settings,
    read_tensors,
    write_model,
)
from weight_tools.model.checkpoint import Checkpoint
from weight_tools.storage.source import Source

HEAD, TABLE = "lm_head", "model.embed_tokens"
TIED = CONFIG | {"tie_word_embeddings": True}


@pytest.mark.parametrize(
    ("form", "layers"),
    [("nvfp4_tl", [HEAD, TABLE]), ("modelopt", [HEAD]), ("compressed-tensors", [HEAD])],
)
def test_included_layers_are_stored_quantized(quantize, source, work, form, layers):
    quantize(source, "-o", "out", "--format", form, *(f"--include={layer}" for layer in layers))
    checkpoint, settings = Checkpoint.open(Source.find("out")), read_settings(work / "out")
    for layer in layers:
        expected = quantize_matrix(llama_tensors()[f"{layer}.weight"]).dequantize()
        torch.testing.assert_close(checkpoint.dequantize(layer), expected)
    assert HEAD not in settings["ignore"]
    if form != "nvfp4_tl":
        nested = ["re:.*lm_head$"] if form == "compressed-tensors" else []  # for multimodal models
        assert settings["config_groups"]["group_0"]["targets"] == ["Linear", HEAD, *nested]
        assert settings["producer"]["name"] == "nvfp4-tl"
    if form == "modelopt":
        maker = json.loads((work / "out/hf_quant_config.json").read_text())["producer"]
        assert (maker["name"], maker["written_by"]) == ("modelopt", settings["producer"])


@pytest.mark.parametrize("is_repeated", [False, True])
def test_a_tied_head_is_its_embeddings(quantize, refusal, work, is_repeated):
    tensors = llama_tensors()
    del tensors[f"{HEAD}.weight"]
    tensors |= {f"{HEAD}.weight": tensors[f"{TABLE}.weight"].clone()} if is_repeated else {}
    write_model(work / "tiny", tensors, TIED)
    assert "tied to them" in refusal("tiny", "--include", HEAD, "--format", "modelopt")
    report = json.loads(quantize("tiny", "--include", HEAD, "--json"))
    assert TABLE in report["layers"]
    assert not report["left_alone"]
    assert not [name for name in read_tensors(work / "tiny-nvfp4") if HEAD in name]
    spared = quantize(
        "tiny", "-o", "b", "--include", TABLE, "--ignore", HEAD, "--dry-run", "--json"
    )
    assert TABLE not in json.loads(spared)["layers"]


def test_the_whole_models_config_says_whether_the_head_is_tied(quantize, work):
    config = CONFIG | {"tie_word_embeddings": False, "text_config": TIED}
    write_model(work / "tiny", llama_tensors(), config)
    layers = json.loads(quantize("tiny", "--include", HEAD, "--json"))["layers"]
    assert {HEAD, TABLE} & {*layers} == {HEAD}


def test_what_cannot_be_included_is_refused(refusal, work):
    router = {"model.layers.0.mlp.gate.weight": torch.ones(4, 64)}
    write_model(work / "scaled", llama_tensors() | {f"{HEAD}.logit_scale": torch.ones(96)})
    assert "not the weight of a plain layer" in refusal("scaled", "--include", HEAD)
    write_model(work / "tiny", llama_tensors() | router, TIED)
    assert "matches no layer that would be left alone" in refusal("tiny", "--include", "q_proj")
    assert "keep routers" in refusal("tiny", "--include", "gate")
    assert "their values differ" in refusal("tiny", "--include", HEAD)
