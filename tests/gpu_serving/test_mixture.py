"""A small random mixture of experts on a Hopper GPU, with torch.compile and CUDA graphs."""

import random

import pytest
import torch

from tests.gpu_serving.server import REFERENCE, Server
from tests.integration.checkpoints import (
    VOCABULARY,
    dequantized_model,
    write_original,
    write_quantized,
)

pytestmark = pytest.mark.hopper

SHAPE = {"hidden_size": 256, "moe_intermediate_size": 160, "head_dim": 64}
SHAPE |= {"num_experts": 16, "num_experts_per_tok": 4, "max_position_embeddings": 512}
PROMPT = random.Random(0).choices(range(VOCABULARY), k=250)
NEW_TOKENS = 250


@pytest.fixture(scope="module")
def mixture(work):
    return write_quantized(write_original(work / "floats", "qwen3_moe", **SHAPE), work / "mixture")


@pytest.fixture(scope="module")
def servers(work, mixture):
    def start(name, *options):
        return Server(mixture, ["--skip-tokenizer-init", *options], work / f"{name}.log", work)

    with start("mixture", "--enable-sleep-mode") as ours, start("slow", *REFERENCE) as reference:
        yield ours, reference


def test_logprobs_match_the_reference_backend(servers, mixture):
    """As for a dense model, but by the median, since rounding gives a few tokens other experts."""
    ours, slow = servers
    tokens, logprobs = ours.extend(PROMPT, NEW_TOKENS)
    reference = torch.tensor(slow.extend(tokens, 1)[1][:-1])
    with torch.no_grad():
        exact = dequantized_model(mixture)(torch.tensor([tokens])).logits[0].log_softmax(dim=-1)
    exact = exact[range(len(reference)), tokens[1:]]
    for part in slice(-NEW_TOKENS), slice(-NEW_TOKENS, None):  # prefill, then decoding
        difference = (torch.tensor(logprobs) - reference)[part].abs().median()
        rounding = (reference - exact)[part].abs().median()
        print(f"{difference:.4f} from the reference, which is {rounding:.4f} from float32")
        assert difference <= 2 * rounding
    signs = "runs experts on the hopper backend", "Compiling a graph", "Graph capturing finished"
    assert [sign for sign in signs if sign not in ours.log] == []


@pytest.mark.parametrize("level", [1, 2])
def test_sleep_and_wake(servers, level):
    """Level 2 discards the weights, so they are loaded again into what the graphs captured."""
    ours, _ = servers
    before = ours.extend(PROMPT[:20], 8)
    ours.post(f"/sleep?level={level}")
    ours.post("/wake_up?tags=weights")
    if level == 2:
        ours.call("reload_weights")
    assert ours.post("/wake_up")["status"] == "awake"
    assert ours.extend(PROMPT[:20], 8) == before
    assert "Sleep mode freed" in ours.log
