import math

import pytest
import torch

from tests.weight_tools.support import CONFIG, llama_tensors, read_tensors, write_model


@pytest.mark.parametrize("value", [math.nan, -math.inf])
@pytest.mark.parametrize(
    "name",
    [
        "model.layers.1.mlp.up_proj.weight",
        "model.layers.1.self_attn.q_proj.bias",
        "model.embed_tokens.weight",
        "model.norm.weight",
    ],
)
def test_a_damaged_weight_is_refused_by_name(refusal, work, name, value):
    tensors = llama_tensors()
    tensors[name].view(-1)[40] = value
    assert f"{name} holds {value}" in refusal(write_model(work / "tiny", tensors))


def test_buffers_of_any_kind_are_copied(quantize, work):
    buffers = {
        "model.layers.0.attn.masked_bias": torch.tensor(-math.inf),
        "model.layers.0.attn.bias": torch.ones(1, 1, 3, 3, dtype=torch.bool),
        "model.position_ids": torch.arange(5).unsqueeze(0),
        "model.nothing": torch.zeros(0, 3),
    }
    quantize(write_model(work / "tiny", llama_tensors() | buffers))
    written = read_tensors(work / "tiny-nvfp4")
    torch.testing.assert_close({name: written[name] for name in buffers}, buffers, rtol=0, atol=0)


@pytest.mark.parametrize("method", ["awq", "gptq", "modelopt", "compressed-tensors"])
def test_a_quantized_source_is_refused(refusal, work, method):
    config = CONFIG | {"quantization_config": {"quant_method": method}}
    assert f"already quantized ({method})" in refusal(write_model(work / "tiny", {}, config))


def test_so_is_a_quantized_text_model_inside_a_multimodal_one(refusal, work):
    config = CONFIG | {"text_config": {"quantization_config": {"quant_method": "awq"}}}
    assert "already quantized (awq)" in refusal(write_model(work / "tiny", {}, config))


def test_our_own_output_is_refused(quantize, refusal, source):
    quantize(source)
    assert "already quantized (nvfp4_tl)" in refusal("tiny-nvfp4")


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("weight", torch.uint8),
        ("weight_scale", torch.float8_e4m3fn),
        ("qweight", torch.int32),
        ("weight_scale_2", torch.float32),
    ],
)
def test_quantized_tensors_are_refused_whatever_the_config_says(refusal, work, name, dtype):
    name = f"model.layers.0.mlp.up_proj.{name}"
    tensors = llama_tensors() | {name: torch.zeros(8, 8, dtype=dtype)}
    message = refusal(write_model(work / "tiny", tensors))
    assert f"{name} ({dtype}) shows that the model is already quantized" in message


@pytest.mark.parametrize("file", ["hf_quant_config.json", "adapter_config.json"])
def test_a_file_that_changes_what_the_weights_mean_is_refused(refusal, source, file):
    (source / file).write_text("{}")
    assert file in refusal(source)
