"""A real engine gives the log-probabilities of transformers on the dequantized weights."""

import gc
import json
from functools import partial
from unittest import mock

import pytest
import torch

from nvfp4_linear.weight import STORED_NAMES, NVFP4Weight
from tests.integration import engine
from tests.integration.checkpoints import (
    assert_matches_transformers,
    edited,
    read,
    write_quantized,
    write_with_unequal_scales,
)
from tests.integration.engine import FLAG

assert_same = partial(torch.testing.assert_close, atol=0, rtol=0)


@pytest.mark.parametrize("model", ["qwen3", "llama", "phi3"])
def test_a_quantized_checkpoint_and_one_quantized_at_load(run, original, quantized, model):
    answer, held = run(engine.serve, quantized(model), **FLAG).value
    assert_matches_transformers(answer, quantized(model))

    answer, held_after_quantizing = run(engine.serve, original(model), **FLAG).value
    assert_matches_transformers(answer, quantized(model))
    assert_same(held_after_quantizing, held)


def test_our_checkpoint_needs_no_flag_and_one_line_names_the_backend(run, quantized):
    outcome = run(engine.serve, quantized("qwen3"))
    assert_matches_transformers(outcome.value[0], quantized("qwen3"))
    (line,) = (line for line in outcome.log.splitlines() if "nvfp4_tl uses" in line)
    assert "the reference backend" in line
    assert "cpu" in line
    assert "Attempted to load weight" not in outcome.log  # vLLM's warning of a dtype conversion


@pytest.mark.parametrize("model", ["qwen3", "llama"])
def test_fused_parts_keep_their_own_global_scales(run, quantized, tmp_path, model):
    write_with_unequal_scales(quantized(model), tmp_path)
    answer, held = run(engine.serve, tmp_path).value
    assert_matches_transformers(answer, tmp_path)
    assert held["model.layers.0.self_attn.qkv_proj.weight_scale_2"].ndim == 1
    assert held["model.layers.1.self_attn.qkv_proj.weight_scale_2"].ndim == 0


@pytest.mark.parametrize("model", ["qwen3", "llama"])
def test_a_fused_layer_that_is_ignored_whole_keeps_its_precision(run, original, tmp_path, model):
    folder = write_quantized(original(model), tmp_path / "out", ["layers.0.self_attn.[qkv]_proj"])
    answer, held = run(engine.serve, folder).value
    assert_matches_transformers(answer, folder)
    assert held["model.layers.0.self_attn.qkv_proj.weight"].is_floating_point()
    assert held["model.layers.1.self_attn.qkv_proj.weight"].dtype == torch.uint8


def test_two_ranks_split_a_scale_word_and_agree_on_the_global_scale(run, original, quantized, port):
    held = []
    for folder in quantized("qwen3"), original("qwen3"):
        ranks = (partial(engine.serve_as_rank, folder, rank, 2, port, **FLAG) for rank in (0, 1))
        results = [outcome.value for outcome in run.together(*ranks)]
        for answer, _ in results:
            assert_matches_transformers(answer, quantized("qwen3"))
        held.append([tensors for _, tensors in results])
    assert_same(*held)


def test_quantizing_at_load_reads_the_checkpoint_not_its_rounding(run, original, tmp_path):
    with edited(original("qwen3"), tmp_path / "float32") as (tensors, _):
        tensors.update({name: tensor.float() * 1.001 for name, tensor in tensors.items()})
    stored = write_quantized(tmp_path / "float32", tmp_path / "nvfp4")
    assert_same(
        run(engine.load, tmp_path / "float32", dtype="bfloat16", **FLAG).value,
        run(engine.load, stored, dtype="bfloat16").value,
    )


def count_float_layers_at_each_quantization(folder):
    from vllm.model_executor.layers.linear import LinearBase

    from nvfp4_tl.vllm import at_load

    counts = []

    def counting(*args, quantize=at_load.quantize, **kwargs):
        weights = (
            layer.weight for layer in gc.get_objects() if issubclass(type(layer), LinearBase)
        )
        counts.append(sum(w.is_floating_point() and not w.is_meta for w in weights))
        return quantize(*args, **kwargs)

    with mock.patch.object(at_load, "quantize", counting):
        engine.start(folder, **FLAG)
    return counts


@pytest.mark.parametrize("model", ["qwen3", "llama"])
def test_quantizing_at_load_holds_one_layer_in_floats(run, original, model):
    assert run(count_float_layers_at_each_quantization, original(model)).value == [1] * 8


@pytest.mark.parametrize("is_quantized", [True, False])
def test_dummy_weights_give_finite_outputs_through_36_layers(
    run, original, quantized, tmp_path, is_quantized
):
    _, config = read((quantized if is_quantized else original)("qwen3"))
    config |= {"num_hidden_layers": 36, "layer_types": None}
    (tmp_path / "config.json").write_text(json.dumps(config))
    options = {"additional_config": {"nvfp4_tl": {"activations": "auto"}}, "dtype": "bfloat16"}
    (_, logprobs), held = run(engine.serve, tmp_path, load_format="dummy", **FLAG, **options).value
    assert logprobs.isfinite().all()
    layer = "model.layers.35.mlp.down_proj"
    weight = NVFP4Weight.from_stored(*(held[f"{layer}.{kind}"] for kind in STORED_NAMES))
    assert len(weight.codes.unique()) > 200
    assert 0 < weight.dequantize().abs().max() < 0.002


def test_weights_can_be_reloaded(run, quantized, tmp_path):
    with edited(quantized("llama"), tmp_path) as (tensors, _):
        tensors["model.layers.0.self_attn.k_proj.weight"].zero_()
        tensors["model.layers.1.mlp.down_proj.weight_scale_2"] *= 2
    answer = run(engine.serve_after_reloading, tmp_path, quantized("llama")).value
    assert_matches_transformers(answer, quantized("llama"))
