"""The README's commands on a Hopper GPU, with a real model from the hub."""

import itertools
import re

import pytest
import torch

from tests.gpu_serving.server import EAGER, MODEL, REFERENCE, Server, settings
from tests.integration.checkpoints import expected_logprobs

pytestmark = pytest.mark.hopper

PROMPT = (
    "A lighthouse keeper had three duties: to light the lamp at dusk, to keep the lens clean, and "
    "to write down every ship that passed. On stormy nights he stayed awake until morning, winding "
    "the clockwork that turned the light. When the lamps were given electric motors, most keepers "
    "left, and their cottages were sold. Today a visitor who climbs the stairs will find"
)
NEW_TOKENS = 100


@pytest.fixture(scope="module")
def servers(work, quantized):
    kinds = {
        "compiled": (quantized, []),
        "unfused": (quantized, settings(fuse=False)),
        "shortlist": (quantized, settings(head="shortlist")),
        "fp8": (quantized, settings(activations="fp8")),
        "eager": (quantized, EAGER),
        "at_load": (MODEL, EAGER),
        "reference": (quantized, REFERENCE),
    }
    started = {name: Server(*kind, work / f"{name}.log", work) for name, kind in kinds.items()}
    yield started
    for server in started.values():
        server.stop()


@pytest.mark.parametrize("kind", ["eager", "at_load", "compiled", "shortlist", "fp8"])
def test_the_answer_is_sensible(servers, kind):
    answer = servers[kind].answer("What is the capital of France?")
    print(answer)
    assert "Paris" in answer
    assert servers[kind].log.count("nvfp4_tl uses the hopper backend") == 1
    for sign in ("Compiling a graph", "Graph capturing finished"):
        assert (sign in servers[kind].log) == (kind not in ("eager", "at_load"))


@pytest.mark.parametrize("kind", ["eager", "compiled"])
def test_logprobs_match_the_reference_backend(servers, quantized, kind):
    """Two runs that each round to bfloat16 differ by 1.4 times what each does from float32."""
    tokens, logprobs = servers[kind].extend(PROMPT, NEW_TOKENS)
    reference = torch.tensor(servers["reference"].extend(tokens, 1)[1][:-1])
    exact = expected_logprobs(quantized, tokens)[range(len(reference)), tokens[1:]]
    for part in slice(-NEW_TOKENS), slice(-NEW_TOKENS, None):  # prefill, then decoding
        difference = (torch.tensor(logprobs) - reference)[part].abs().mean()
        rounding = (reference - exact)[part].abs().mean()
        print(f"{difference:.4f} from the reference, which is {rounding:.4f} from float32")
        assert difference <= 2 * rounding


def test_fusion_applies_unless_it_is_turned_off(servers):
    for kind in "compiled", "unfused":
        servers[kind].extend(PROMPT, 1)
    assert "SwiGLU, residual add and RMSNorm" in servers["compiled"].log
    assert "fuses into" not in servers["unfused"].log


@pytest.mark.xfail(reason="fusion is 1.17 times as far, on an H100: see docs/vllm.md")
def test_fusion_is_as_near_to_float32_as_no_fusion(servers, quantized):
    errors = {"compiled": [], "unfused": []}
    for start, (kind, found) in itertools.product(range(0, 300, 25), errors.items()):
        tokens, logprobs = servers[kind].extend(PROMPT[start:], 20)
        exact = expected_logprobs(quantized, tokens)[range(len(logprobs)), tokens[1:]]
        found.append((torch.tensor(logprobs) - exact).abs())
    fused, unfused = (torch.cat(found).mean() for found in errors.values())
    print(f"{fused:.4f} from float32 with fusion, and {unfused:.4f} without")
    assert fused <= 1.15 * unfused  # three standard errors of the ratio


def test_the_shortlist_gives_the_16_bit_heads_greedy_text(servers):
    tokens, logprobs = servers["shortlist"].extend(PROMPT, 20)
    expected, exact = servers["compiled"].extend(PROMPT, 20)
    assert tokens == expected
    assert logprobs[-20:] == pytest.approx(exact[-20:], abs=0.13)  # one rounding of a logit


def test_quantizing_at_load_gives_the_same_bits(servers):
    assert servers["at_load"].extend(PROMPT, 8) == servers["eager"].extend(PROMPT, 8)


def test_a_second_start_finds_the_same_compile_cache(servers, quantized, work):
    first = servers["compiled"].extend(PROMPT, 8)
    again = Server(quantized, [], work / "again.log", work)
    try:
        assert again.extend(PROMPT, 8)[0] == first[0]
        folders = re.findall(r"Using cache directory: (\S+)", servers["compiled"].log + again.log)
        assert len(folders) == 2 and folders[0] == folders[1]
    finally:
        again.stop()
