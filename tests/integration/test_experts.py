"""Mixtures of experts on a real engine, against transformers on the dequantized weights."""

from functools import partial

import pytest
import torch

from tests.integration import engine
from tests.integration.checkpoints import assert_matches_model, dequantized_model
from tests.integration.engine import FLAG

assert_same = partial(torch.testing.assert_close, atol=0, rtol=0)
FAMILIES = ["qwen3_moe", "qwen2_moe", "mixtral", "granitemoe", "gpt_oss", "llama4_text"]
FAMILIES += ["nemotron_h", "deepseek_v3"]


def of_experts(held):
    return {name: tensor for name, tensor in held.items() if ".routed_experts.w" in name}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_quantized_checkpoint_and_one_quantized_at_load(run, original, quantized, family):
    outcome = run(engine.serve, quantized(family))
    answer, held = outcome.value
    assert_matches_model(answer, dequantized_model(quantized(family)))
    assert {t.dtype for name, t in held.items() if name.endswith("w2_weight")} == {torch.uint8}
    (line,) = (line for line in outcome.log.splitlines() if "nvfp4_tl runs experts" in line)
    assert "reference backend" in line
    assert "one at a time" in line
    assert "cannot tell" not in outcome.log

    assert_same(of_experts(run(engine.load, original(family), **FLAG).value), of_experts(held))


def benchmark_a_tiny_model():
    from benchmarks import moe_serving

    torch.compiler.set_stance("force_eager")
    model = moe_serving.MODEL | {"hidden_size": 256, "vocab_size": 1000, "num_hidden_layers": 2}
    model |= {"moe_intermediate_size": 32, "num_experts": 16, "num_attention_heads": 4}
    loads = {"decode": moe_serving.Load(2, 4, 2), "prefill": moe_serving.Load(1, 60, 1)}
    options = engine.SMALL | {"load_format": "dummy", "dtype": "bfloat16"}
    return moe_serving.measure("ours", model, loads, **options)


def test_the_benchmark_spreads_tokens_over_dummy_experts(run):
    result = run(benchmark_a_tiny_model).value
    assert 0.5 < result["routing"]["idlest"] <= result["routing"]["busiest"] < 1.5
    assert min(result["decode"], result["prefill"]) > 0
