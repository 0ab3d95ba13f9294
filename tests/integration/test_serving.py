"""A real engine gives the log-probabilities of transformers on the dequantized weights."""

import pytest
import torch

from tests.integration import engine
from tests.integration.checkpoints import assert_matches_transformers

OURS = {"quantization": "nvfp4_tl"}


@pytest.mark.parametrize("model", ["qwen3", "llama", "phi3"])
def test_a_quantized_checkpoint_and_one_quantized_at_load(run, original, quantized, model):
    answer, held = run(engine.serve, quantized(model), **OURS).value
    assert_matches_transformers(answer, quantized(model))

    answer, held_after_quantizing = run(engine.serve, original(model), **OURS).value
    assert_matches_transformers(answer, quantized(model))
    torch.testing.assert_close(held_after_quantizing, held, atol=0, rtol=0)
