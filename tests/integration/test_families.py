"""Models whose layers vLLM renames or transposes on their way from the checkpoint."""

import pytest
import torch

from tests.integration import engine
from tests.integration.architectures import write_tiny
from tests.integration.checkpoints import (
    assert_matches_model,
    dequantized_model,
    edited,
    write_quantized,
    write_with_tower,
)
from tests.integration.engine import FLAG
from tests.integration.release_files import OPTIONS, as_released
from weight_tools.rewrite.from_floats import quantize_checkpoint
from weight_tools.rewrite.from_nvfp4 import convert_checkpoint


def test_conv1d_layers_and_included_embeddings_that_are_also_the_head(run, original, tmp_path):
    folder = write_quantized(original("gpt2"), tmp_path / "out", include=["lm_head"])
    answer, _ = run(engine.serve, folder).value
    assert_matches_model(answer, dequantized_model(folder))


def test_bloom_which_reorders_every_tensor_of_its_qkv(run, tmp_path):
    folder = write_quantized(write_tiny(tmp_path / "bloom", "BloomForCausalLM"), tmp_path / "out")
    assert_matches_model(run(engine.ask, folder).value, dequantized_model(folder))


def test_molmo_whose_layers_and_head_vllm_does_not_name(run, tmp_path):
    original = as_released(
        write_tiny(tmp_path / "tiny", "Molmo2ForConditionalGeneration"), tmp_path / "original"
    )
    options = OPTIONS["molmo2"] | {"language_model_only": True, "skip_tokenizer_init": False}
    folder = write_quantized(original, tmp_path / "head", include=["lm_head"])
    assert_matches_model(run(engine.ask, folder, **options).value, dequantized_model(folder))
    report = quantize_checkpoint(str(original), tmp_path / "spared", ignore=["blocks.1.mlp"])
    assert "cannot leave model.transformer.blocks.1.mlp.ff_out in floats" in report.warnings[0]
    assert "does not tell its name" in run(engine.load, tmp_path / "spared", **options).refusal


@pytest.mark.parametrize("target", ["nvfp4_tl", "compressed-tensors"])
def test_a_vision_language_model_with_an_ignored_layer(run, tmp_path, target):
    original = write_with_tower(tmp_path / "original")
    ours = write_quantized(original, tmp_path / "ours", ["layers.1.mlp.down_proj"])
    convert_checkpoint(str(ours), tmp_path / target, target)
    with edited(tmp_path / target, tmp_path / target) as (tensors, _):  # as text-only releases do
        for name in [name for name in tensors if "vision" in name and target == "modelopt"]:
            del tensors[name]
    answer, _ = run(engine.serve, tmp_path / target, language_model_only=True, **FLAG).value
    assert_matches_model(answer, dequantized_model(ours))


def test_modelopts_kv_scales_reach_an_attention_of_any_name(run, quantized, tmp_path):
    with edited(quantized("gpt_neox"), tmp_path) as (tensors, _):
        tensors["gpt_neox.layers.1.attention.k_proj.k_scale"] = torch.tensor(0.25)
        tensors["gpt_neox.layers.1.attention.v_proj.v_scale"] = torch.tensor(0.5)
    held = run(engine.load, tmp_path, kv_cache_dtype="fp8", dtype="bfloat16").value
    assert held["model.layers.1.attention.attn._k_scale"] == 0.25
    assert held["model.layers.1.attention.attn._v_scale"] == 0.5
