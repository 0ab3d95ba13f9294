"""Mixtures that ModelOpt and llm-compressor wrote, against those tools' own dequantized weights."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from tests.integration import engine
from tests.integration.checkpoints import (
    PROMPT,
    TOLERANCE,
    assert_matches_model,
    dequantized_model,
    edited,
)
from tests.integration.engine import FLAG
from tests.integration.fp8_experts import with_scales_as_vllm_loads_them, write_tiled
from tests.nvfp4_linear.support import DATA
from weight_tools.model.faults import verify_checkpoint
from weight_tools.rewrite.from_nvfp4 import convert_checkpoint

MIXTURES = DATA / "other_tools_moe"
EXPECTED = load_file(MIXTURES / "logprobs.safetensors")
assert_close = partial(torch.testing.assert_close, atol=TOLERANCE, rtol=0)


def serve(folder):
    """Gives the answer, and the type of each layer's expert weights."""
    llm = engine.start(folder, **FLAG)
    held = engine.model_of(llm).state_dict()
    kinds = ".w2_weight", ".w2_weight_packed"
    return engine.answer(llm), [t.dtype for name, t in held.items() if name.endswith(kinds)]


@pytest.mark.parametrize("sample", sorted(EXPECTED))
def test_vllm_serves_it(run, sample):
    (_, logprobs), dtypes = run(serve, MIXTURES / sample).value
    assert_close(logprobs[: len(PROMPT)], EXPECTED[sample])
    assert dtypes == [torch.uint8] + [torch.float8_e4m3fn] * sample.endswith("mixed")


@pytest.mark.parametrize("sample", sorted(EXPECTED))
def test_weight_tools_verifies_and_converts_it(sample, tmp_path):
    assert verify_checkpoint(str(MIXTURES / sample)).faults == []
    target = "compressed-tensors" if sample.endswith("mixed") else "nvfp4_tl"
    convert_checkpoint(str(MIXTURES / sample), tmp_path / "out", target)
    logits = dequantized_model(tmp_path / "out")(torch.tensor([PROMPT]) % 32).logits[0]
    assert_close(logits.log_softmax(dim=-1), EXPECTED[sample])


@pytest.mark.parametrize(
    ("kind", "damage"),
    [("weight_scale", None), ("weight_scale", lambda t: t[1:]), ("weight_scale_2", torch.neg)],
)
def test_verify_finds_damage_to_fused_experts(tmp_path, kind, damage):
    with edited(MIXTURES / "modelopt_gpt_oss", tmp_path) as (tensors, _):
        name = f"model.layers.0.mlp.experts.down_proj_{kind}"
        tensor = tensors.pop(name)
        tensors |= {name: damage(tensor)} if damage else {}
    faults = [fault.message for fault in verify_checkpoint(str(tmp_path)).faults]
    assert any(f"experts.2.down_proj.{kind} is " in fault for fault in faults)


def test_sound_fp8_experts_that_gpt_oss_would_misread_are_refused(run, tmp_path):
    mixture = "model.layers.0.mlp.experts"
    with edited(MIXTURES / "modelopt_gpt_oss", tmp_path) as (tensors, config):
        recipes = {"model.layers.0": "NVFP4", mixture: "FP8"}
        recipes = {layer: {"quant_algo": algorithm} for layer, algorithm in recipes.items()}
        settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": recipes}
        config["quantization_config"] |= settings
        for name in f"{mixture}.gate_up_proj", f"{mixture}.down_proj":
            tensors[name] = tensors[name].repeat(1, 2, 1).to(torch.float8_e4m3fn)
            tensors[f"{name}_weight_scale"] = tensors.pop(f"{name}_weight_scale_2")
    assert verify_checkpoint(str(tmp_path)).faults == []
    assert f"{mixture} is FP8 W8A8, which" in run(serve, tmp_path).refusal


@pytest.fixture(scope="module")
def tiled(tmp_path_factory):
    return write_tiled(tmp_path_factory.mktemp("tiled"))


def test_fp8_experts_with_a_scale_for_each_tile(run, tiled):
    assert_matches_model(run(serve, tiled).value[0], dequantized_model(tiled))


def test_weight_tools_reads_those_scales_under_either_name(tiled, tmp_path):
    folder = with_scales_as_vllm_loads_them(tiled, tmp_path / "renamed", torch.clone)
    assert verify_checkpoint(str(folder)).faults == []
    convert_checkpoint(str(folder), tmp_path / "out", "compressed-tensors")
    converted, original = (dequantized_model(f).state_dict() for f in (tmp_path / "out", tiled))
    torch.testing.assert_close(converted, original)


def test_scales_of_tiles_that_vllm_would_crop_are_refused(run, tiled, tmp_path):
    finer = with_scales_as_vllm_loads_them(tiled, tmp_path, lambda scales: scales.repeat(2, 2))
    assert (
        "weight_scale_inv is float32 [2, 4]; expected floats shaped [1, 2]"
        in run(serve, finer).refusal
    )
