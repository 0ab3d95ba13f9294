"""`input_scale`, `k_scale` and `v_scale` are used for what they mean, or not at all."""

import pytest
import torch

from tests.integration import engine
from tests.integration.checkpoints import assert_matches_transformers, edited

K_SCALE = "model.layers.1.self_attn.k_proj.k_scale"
V_SCALE = "model.layers.1.self_attn.v_proj.v_scale"


def write_with_scales(quantized, folder, scales):
    with edited(quantized, folder) as (tensors, _):
        layers = [name.removesuffix("weight_scale") for name in tensors if name.endswith("_scale")]
        tensors.update({f"{layer}input_scale": torch.tensor(7.0) for layer in layers})
        tensors.update({name: torch.tensor(value) for name, value in scales.items()})
    return folder


@pytest.mark.parametrize("model", ["qwen3", "llama"])
def test_they_change_nothing_at_full_precision(run, quantized, tmp_path, model):
    write_with_scales(quantized(model), tmp_path, {K_SCALE: 0.3, V_SCALE: 0.7})
    answer, _ = run(engine.serve, tmp_path).value
    assert_matches_transformers(answer, quantized(model))


@pytest.mark.parametrize("model", ["qwen3", "llama"])
def test_an_fp8_cache_gets_its_scales(run, quantized, tmp_path, model):
    write_with_scales(quantized(model), tmp_path, {K_SCALE: 0.3, V_SCALE: 0.7})
    held = run(engine.load, tmp_path, kv_cache_dtype="fp8", dtype="bfloat16").value
    assert held["model.layers.1.self_attn.attn._k_scale"] == torch.tensor(0.3)
    assert held["model.layers.1.self_attn.attn._v_scale"] == torch.tensor(0.7)


@pytest.mark.parametrize(
    ("scales", "message"),
    [
        ({K_SCALE: 0.3}, "lacks the v_scale of model.layers.1.self_attn"),
        ({K_SCALE: -1.0, V_SCALE: 0.7}, "k_scale of model.layers.1.self_attn.attn is -1.0"),
    ],
)
def test_an_fp8_cache_refuses_bad_scales(run, quantized, tmp_path, scales, message):
    write_with_scales(quantized("qwen3"), tmp_path, scales)
    assert message in run(engine.load, tmp_path, kv_cache_dtype="fp8", dtype="bfloat16").refusal


def test_scales_of_queries_and_of_single_heads(run, quantized, tmp_path):
    attention, heads = "model.layers.1.self_attn", [[[0.25]], [[0.5]]]
    scales = {"k_scale": heads, "v_scale": heads, "q_proj.q_scale": 2.0, "prob_scale": 4.0}
    scales = {f"{attention}.{name}": value for name, value in scales.items()}
    write_with_scales(quantized("llama"), tmp_path, scales)
    held = run(engine.load, tmp_path, kv_cache_dtype="fp8", dtype="bfloat16").value
    found = [float(held[f"{attention}.attn._{kind}_scale"]) for kind in ("k", "v", "q", "prob")]
    assert found == [0.5, 0.5, 2, 4]
