"""Speculative decoding on a Hopper GPU. vLLM's runner for CPUs without Triton cannot do it."""

import json

import pytest

from tests.gpu_serving.server import EAGER, Server

pytestmark = pytest.mark.hopper


def test_a_model_accepts_its_own_drafts(quantized, work):
    """Only rounding can make the two disagree."""
    draft = {"method": "draft_model", "model": str(quantized), "num_speculative_tokens": 3}
    options = [*EAGER, "--speculative-config", json.dumps(draft)]
    with Server(quantized, options, work / "speculation.log", work) as server:
        assert "Paris" in server.answer("What is the capital of France?")
        server.answer("Write a story about a lighthouse keeper.")
        drafted = server.metric("vllm:spec_decode_num_draft_tokens_total")
        accepted = server.metric("vllm:spec_decode_num_accepted_tokens_total")
    print(f"{accepted:.0f} of {drafted:.0f} drafted tokens were accepted")
    assert accepted > 0.6 * drafted > 0
