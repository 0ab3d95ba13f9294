"""Mixtures of experts on a real engine, against transformers on the dequantized weights."""

import json
from functools import partial

import pytest
import torch

from nvfp4_linear.checkpoint.modelopt import ModelOpt
from nvfp4_linear.quantize import quantize
from nvfp4_linear.weight import NVFP4Weight
from tests.integration import engine
from tests.integration.checkpoints import (
    COMMON,
    MIXTURES,
    MODELS,
    assert_matches_model,
    dequantized_model,
    edited,
    randomize,
    read,
    write_original,
    write_quantized,
)
from tests.integration.engine import FLAG
from weight_tools.rewrite.from_nvfp4 import convert_checkpoint

assert_same = partial(torch.testing.assert_close, atol=0, rtol=0)
EXPERTS = "model.layers.1.mlp.experts"


@pytest.mark.parametrize("family", MIXTURES)
def test_a_quantized_checkpoint_and_one_quantized_at_load(run, original, quantized, family):
    outcome = run(engine.serve, quantized(family))
    answer, held = outcome.value
    assert_matches_model(answer, dequantized_model(quantized(family)))
    assert {t.dtype for name, t in held.items() if name.endswith("w2_weight")} == {torch.uint8}
    (line,) = (line for line in outcome.log.splitlines() if "nvfp4_tl runs experts" in line)
    assert "reference backend" in line
    assert "one at a time" in line
    assert "leaves it to vLLM" not in outcome.log

    assert_same(run(engine.load, original(family), **FLAG).value, held)


def test_512_experts_of_which_most_are_idle(run, tmp_path):
    sizes = {"num_experts": 512, "hidden_size": 32, "moe_intermediate_size": 16}
    floats = write_original(tmp_path / "floats", "qwen3_moe", num_hidden_layers=1, **sizes)
    folder = write_quantized(floats, tmp_path / "nvfp4")
    assert_matches_model(run(engine.serve, folder).value[0], dequantized_model(folder))


@pytest.fixture(scope="module")
def calibrated(quantized, tmp_path_factory):
    """With input scales, which make the other formats' copies W4A4."""
    folder = tmp_path_factory.mktemp("calibrated")
    with edited(quantized("deepseek_v3"), folder) as (tensors, _):
        layers = [name.removesuffix("weight_scale") for name in tensors if name.endswith("_scale")]
        tensors |= {f"{layer}input_scale": torch.tensor(0.01) for layer in layers}
    return folder


@pytest.mark.parametrize("target", ["modelopt", "compressed-tensors"])
def test_another_tools_checkpoint_with_unequal_scales(run, calibrated, tmp_path, target):
    convert_checkpoint(str(calibrated), tmp_path / "out", target)
    with edited(tmp_path / "out", tmp_path / "out") as (tensors, _):
        for name in list(tensors):
            if ".up_proj.weight_" in name and name.endswith(("scale_2", "global_scale")):
                tensors[name] *= 2
            if name.startswith(f"{EXPERTS}.3.") and ".input_" in name:  # calibration missed it
                del tensors[name]
        assert any(f"{EXPERTS}.2.up_proj.input_" in name for name in tensors)
    answer, _ = run(engine.serve, tmp_path / "out", **FLAG).value
    assert_matches_model(answer, dequantized_model(tmp_path / "out"))


def write_fused_llama4(folder):
    """As ModelOpt writes it: 3-D and transposed, with one global scale for all experts.

    The second layer's are FP8. Gives the model in floats that it stands for.
    """
    from transformers import Llama4Config, Llama4ForConditionalGeneration

    text = COMMON | MODELS["llama4_text"]
    vision = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 28, "vision_output_dim": 32}
    vision |= {"projector_input_dim": 32, "projector_output_dim": 32}
    model = Llama4ForConditionalGeneration(Llama4Config(text_config=text, vision_config=vision))
    randomize(model).save_pretrained(folder)
    with edited(folder, folder) as (tensors, config):
        for name in [name for name in tensors if ".experts." in name]:
            experts = model.get_parameter(name).data.mT
            tensors[f"{name}_input_scale"] = torch.tensor(0.01)
            if ".layers.1." in name:
                scale = tensors[f"{name}_weight_scale"] = experts.abs().max() / 448
                tensors[name] = (experts.mT / scale).to(torch.float8_e4m3fn)
                experts.copy_(tensors[name].float().mT * scale)
                continue
            weight = quantize(experts.flatten(0, 1))
            experts.copy_(weight.dequantize().view(experts.shape))
            stored = ModelOpt.stored_weight(weight)
            for suffix, kind in ("", "weight"), ("_weight_scale", "weight_scale"):
                tensors[name + suffix] = stored[kind].unflatten(0, experts.shape[:2]).mT
            tensors[f"{name}_weight_scale_2"] = weight.global_scale
        recipes = {
            f"language_model.model.layers.{layer}.feed_forward.experts": {"quant_algo": algorithm}
            for layer, algorithm in enumerate(["NVFP4", "FP8"])
        }
        settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": recipes}
        config["quantization_config"] = {"quant_method": "modelopt", **settings}
    return model.eval()


def test_modelopts_fused_llama4(run, tmp_path):
    model = write_fused_llama4(tmp_path)
    assert_matches_model(run(engine.ask, tmp_path, language_model_only=True, **FLAG).value, model)


def test_experts_that_are_left_alone_stay_with_vllm(run, original, tmp_path):
    ignore = ["layers.0.block_sparse_moe.*_linear"]
    held = run(engine.load, write_quantized(original("granitemoe"), tmp_path / "out", ignore)).value
    first, second = (tensor for name, tensor in held.items() if name.endswith(".w13_weight"))
    assert (first.dtype, second.dtype) == (torch.float32, torch.uint8)


@pytest.mark.parametrize("is_quantized", [True, False])
def test_dummy_weights(run, original, quantized, tmp_path, is_quantized):
    _, config = read((quantized if is_quantized else original)("gpt_oss"))
    (tmp_path / "config.json").write_text(json.dumps(config))
    (_, logprobs), held = run(engine.serve, tmp_path, load_format="dummy", **FLAG).value
    assert logprobs.isfinite().all()
    kinds = "weight", "weight_scale", "weight_scale_2"
    weight = NVFP4Weight(*(held[f"{EXPERTS}.routed_experts.w2_{kind}"][3] for kind in kinds), 96)
    assert len(weight.codes.unique()) > 200
    assert 0 < weight.dequantize().abs().max() < 0.002


@pytest.mark.parametrize(
    ("family", "is_quantized", "mode"),
    [
        ("deepseek_v3", True, "layerwise"),
        ("gpt_oss", False, "layerwise"),
        ("qwen3_moe", True, "direct"),
    ],
)
def test_weights_can_be_reloaded(run, original, quantized, tmp_path, family, is_quantized, mode):
    folder = (quantized if is_quantized else original)(family)
    with edited(folder, tmp_path) as (tensors, _):
        for name, tensor in tensors.items():
            if "_proj" in name and tensor.is_floating_point():
                tensors[name] = tensor * 2
    environment = {"VLLM_RELOAD_MODE": mode}
    answer = run(engine.serve_after_reloading, tmp_path, folder, environment=environment).value
    assert_matches_model(answer, dequantized_model(quantized(family)))


def ours_and_vllms_activations():
    from types import SimpleNamespace

    from torch.nn import functional
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers import activation as native
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation

    from nvfp4_tl.vllm.experts.support import activation_of

    x = 6 * torch.randn(64, 32, generator=torch.Generator().manual_seed(0))
    gate, up = x.chunk(2, dim=1)
    plain = {"silu": functional.silu, "gelu": functional.gelu, "relu2": lambda g: g.relu() ** 2}
    plain["gelu_tanh"] = partial(functional.gelu, approximate="tanh")
    cases = [(name, {}, function(gate) * up) for name, function in plain.items()]
    cases += [(f"{name}_no_mul", {}, function(x)) for name, function in plain.items()]
    clamp = {"swiglu_limit": 3.0}
    oai = clamp | {"swiglu_alpha": 1.5, "swiglu_beta": 0.5}
    soft = {"activation_situ_beta": 2.0}
    softer = soft | {"activation_situ_linear_beta": 5.0}
    alternating = torch.stack([gate, up], dim=2).flatten(1)
    with set_current_vllm_config(VllmConfig()):
        cases += [
            ("silu", clamp, native.SiluAndMulWithClamp(3.0).forward_native(x)),
            ("swigluoai", {}, native.SwigluOAIAndMul().forward_native(alternating)),
            (
                "swigluoai_uninterleave",
                oai,
                native.SiluAndMulWithClamp(3, 1.5, 0.5).forward_native(x),
            ),
            ("swiglustep", {}, native.SwigluStepAndMul().forward_native(x)),
            ("swiglustep", clamp, native.SwigluStepAndMul(3.0).forward_native(x)),
            ("situ", soft, native.SituAndMul(2.0).forward_native(x)),
            ("situ", softer, native.SituAndMul(2.0, 5.0).forward_native(x)),
        ]
    assert {name for name, _, _ in cases} == {kind.value for kind in MoEActivation}

    def ours(name, numbers):
        moe = SimpleNamespace(
            activation=MoEActivation(name), **dict.fromkeys(oai | softer) | numbers
        )
        return activation_of(moe, EXPERTS).apply(x)

    with pytest.raises(ValueError, match=f"{EXPERTS} has the activation gelu with limit 3"):
        ours("gelu", clamp)
    return [(ours(name, numbers), expected) for name, numbers, expected in cases]


def test_every_activation_of_vllms_has_its_twin(run):
    for ours, expected in run(ours_and_vllms_activations).value:
        torch.testing.assert_close(ours, expected)
