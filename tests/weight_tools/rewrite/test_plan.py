import json

import pytest
import torch

from tests.weight_tools.support import llama_tensors, read_settings, read_tensors, write_model


def test_ignoring_part_of_a_fused_layer_leaves_all_of_it_and_says_so(quantize, source, work):
    report = json.loads(quantize(source, "--ignore", "0.self_attn.k_proj", "--json"))
    q, k, v = (f"model.layers.0.self_attn.{part}_proj" for part in "qkv")
    assert report["left_alone"]["matched by --ignore"] == [k]
    assert report["left_alone"]["run as one matrix with an ignored layer"] == [q, v]
    assert read_settings(work / "tiny-nvfp4")["ignore"] == ["lm_head", k, q, v]


def test_a_tied_head_is_listed_though_no_file_holds_it(quantize, work):
    tensors = llama_tensors()
    del tensors["lm_head.weight"]
    quantize(write_model(work / "tiny", tensors), "--ignore", "lm_head")
    assert read_settings(work / "tiny-nvfp4")["ignore"] == ["lm_head"]


@pytest.mark.parametrize(
    ("layer", "shape", "reason"),
    [
        ("model.layers.0.mlp.gate", (4, 64), "routers"),
        ("model.layers.0.lookup", (96, 64), "not known to be linear"),
        ("vision_tower.layers.0.q_proj", (64, 64), "vision"),
        ("model.layers.0.block_sparse_moe.input_linear", (4, 64, 64), "fused into 3-D"),
    ],
)
def test_other_matrices_are_left_alone_and_reported(quantize, work, layer, shape, reason):
    summary = quantize(
        write_model(work / "tiny", llama_tensors() | {f"{layer}.weight": torch.ones(shape)})
    )
    assert any(reason in line and layer in line for line in summary.splitlines())
    assert layer in read_settings(work / "tiny-nvfp4")["ignore"]


def test_experts_stored_singly_are_quantized(quantize, work):
    expert = "model.layers.0.block_sparse_moe.experts.0"
    tensors = {f"{expert}.w{n}.weight": torch.full((64, 64), n * 6.0 * 448) for n in (1, 2, 3)}
    quantize(write_model(work / "tiny", tensors))
    written = read_tensors(work / "tiny-nvfp4")
    assert [written[f"{expert}.w{n}.weight_scale_2"].item() for n in (1, 2, 3)] == [3, 2, 3]


def test_layers_that_may_or_may_not_be_conv1d_are_refused_by_name(refusal, work):
    tensors = {"h.0.attn.c_proj.weight": torch.ones(64, 64), "wte.weight": torch.ones(8, 64)}
    message = refusal(write_model(work / "tiny", tensors, {"model_type": "custom"}))
    assert "not known to be linear layers (h.0.attn.c_proj)" in message


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("re:(", "'re:(' is not a valid regular expression"),
        ("dwn_proj", "'dwn_proj' matches no layer"),
        ("", "'' matches no layer"),
        ("*", "Ignore fewer layers"),
    ],
)
def test_a_bad_ignore_pattern_is_refused(refusal, source, pattern, expected):
    assert expected in refusal(source, "--ignore", "o_proj", "--ignore", pattern)
