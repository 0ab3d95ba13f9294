"""The README's commands on a Hopper GPU, with a real model from the hub."""

import re

import pytest
import torch

from tests.gpu_serving.server import EAGER, MODEL, REFERENCE, Server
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
        "eager": (quantized, EAGER),
        "at_load": (MODEL, EAGER),
        "reference": (quantized, REFERENCE),
    }
    started = {name: Server(*kind, work / f"{name}.log", work) for name, kind in kinds.items()}
    yield started
    for server in started.values():
        server.stop()


@pytest.mark.parametrize("kind", ["eager", "at_load", "compiled"])
def test_the_answer_is_sensible(servers, kind):
    answer = servers[kind].answer("What is the capital of France?")
    print(answer)
    assert "Paris" in answer
    assert servers[kind].log.count("nvfp4_tl uses the hopper backend") == 1
    for sign in ("Compiling a graph", "Graph capturing finished"):
        assert (sign in servers[kind].log) == (kind == "compiled")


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
