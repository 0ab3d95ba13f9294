"""MXFP4 sources, laid out as gpt-oss and DeepSeek-V4 are released."""

import json

import pytest
import torch

from tests.nvfp4_linear.checkpoint.layouts import encode
from tests.weight_tools.support import read_tensors, write_model
from weight_tools.model.checkpoint import Checkpoint
from weight_tools.storage.source import Source

tiny = pytest.importorskip("tests.weight_tools.tiny")

EXPERTS = "model.layers.1.mlp.experts"


@pytest.fixture
def stacks(work):
    """Writes ./tiny, and gives its experts as the float model would hold them."""
    tensors, dense = read_tensors(tiny.write_tiny(work / "tiny", "gpt_oss")), {}
    for name in [name for name in tensors if name.endswith("_proj")]:
        upright = tensors.pop(name).mT
        stored, values = encode("", upright.flatten(0, 1), "mxfp4")
        shape = *upright.shape[:2], -1
        tensors[f"{name}_blocks"] = stored[".weight"].view(torch.uint8).view(*shape, 16)
        tensors[f"{name}_scales"] = stored[".scale"].view(torch.uint8).view(shape)
        dense[name] = values.view(upright.shape).mT
    config = json.loads((work / "tiny/config.json").read_text())
    write_model(work / "tiny", tensors, config | {"quantization_config": {"quant_method": "mxfp4"}})
    return dense


@pytest.mark.parametrize(
    "options",
    [[], ["--ignore", "layers.1.mlp"], ["--method", "gptq", "--calibration-tokens", "64"]],
)
def test_gpt_oss_keeps_every_value(stacks, quantize, convert, faults, options):
    assert json.loads(quantize("tiny", "--json", *options))["warnings"] == []
    assert faults("tiny-nvfp4") == {}
    back = read_tensors(convert("tiny-nvfp4", "bf16"))
    assert all(torch.equal(back[name].float(), values) for name, values in stacks.items())


def test_scales_that_span_too_much_are_reported(stacks, quantize, work):
    tensors = {name: tensor.clone() for name, tensor in read_tensors(work / "tiny").items()}
    tensors[f"{EXPERTS}.down_proj_scales"][2, 0] -= 30
    write_model(work / "tiny", tensors, json.loads((work / "tiny/config.json").read_text()))
    (warning,) = json.loads(quantize("tiny", "--json"))["warnings"]
    assert f"scales of {EXPERTS}.2.down_proj span more" in warning


def test_codes_that_are_typed_as_4_bit_floats(quantize, work):
    stored, dense = encode("layers.0.o_proj", torch.randn(64, 96), "mxfp4")
    stored["layers.0.o_proj.weight"] = stored["layers.0.o_proj.weight"].view(torch.float4_e2m1fn_x2)
    quantize(write_model(work / "tiny", stored, {"quantization_config": {"quant_method": "quark"}}))
    ours = Checkpoint.open(Source.find("tiny-nvfp4"))
    assert torch.equal(ours.dequantize("layers.0.o_proj"), dense)


def test_deepseek_v4_before_and_after_nvidia_quantizes_it(quantize, convert, refusal, work):
    """NVIDIA's files keep FP8 attention, and MXFP4 experts in the draft head."""
    styles = {"layers.0.attn.wq_a": "fp8 of deepseek-v4"}
    for block in "layers.0", "mtp.0":
        styles |= {f"{block}.ffn.experts.0.w{number}": "mxfp4" for number in (1, 2, 3)}
    encoded = {
        layer: encode(layer, torch.randn(160, 160), style) for layer, style in styles.items()
    }
    tensors = {name: tensor for stored, _ in encoded.values() for name, tensor in stored.items()}
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"}
    config = {"model_type": "deepseek_v4", "quantization_config": settings}
    quantize(write_model(work / "tiny", tensors, config))
    ours = Checkpoint.open(Source.find("tiny-nvfp4"))
    assert len(ours.layers) == 6
    assert all(torch.equal(ours.dequantize(layer), encoded[layer][1]) for layer in ours.layers)

    for layer in [layer for layer in styles if layer.startswith("layers.0.ffn")]:
        del tensors[f"{layer}.scale"]
        encoded[layer] = encode(layer, encoded[layer][1], "modelopt")
        tensors |= encoded[layer][0]
    recipes = {"layers.0.ffn.experts": {"quant_algo": "NVFP4"}}
    settings |= {"quant_algo": "MIXED_PRECISION", "quantized_layers": recipes, "ignore": ["*attn*"]}
    back = read_tensors(convert(write_model(work / "nvidia", tensors, config), "bf16"))
    assert all(torch.equal(back[f"{n}.weight"], x.bfloat16()) for n, (_, x) in encoded.items())
    message = refusal("nvidia", "-o", "out", "--format", "modelopt", command="convert")
    assert "cannot hold mtp.0.ffn.experts.0.w1 (nor 2 more layers): it is MXFP4" in message
