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
