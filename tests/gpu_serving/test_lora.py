"""LoRA adapters on a small mixture's experts, on a Hopper GPU, in CUDA graphs and out of them."""

import copy
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from tests.gpu_serving.server import REFERENCE, Server
from tests.gpu_serving.test_mixture import PROMPT, SHAPE
from tests.integration.adapters import unadapted, write_adapter
from tests.integration.checkpoints import write_original, write_quantized

pytestmark = pytest.mark.hopper

NEW_TOKENS = 120
PARTS = {"prefill": slice(-NEW_TOKENS), "decoding": slice(-NEW_TOKENS, None)}
MODELS = "base", "experts", "everything"


@pytest.fixture(scope="module")
def mixture(work):
    floats = write_original(work / "lora-floats", "qwen3_moe", **SHAPE)
    return write_quantized(floats, work / "lora-mixture")


@pytest.fixture(scope="module")
def cases(work, mixture):
    experts = write_adapter(mixture, work / "lora-experts")
    everything = write_adapter(mixture, work / "lora-everything", ["_proj"], seed=1)
    return dict(zip(MODELS, (unadapted(mixture), experts, everything), strict=True))


@pytest.fixture(scope="module")
def servers(work, mixture, cases):
    options = ["--skip-tokenizer-init", "--served-model-name", "base", "--no-enable-prefix-caching"]
    options += ["--enable-lora", "--max-loras", "2", "--lora-modules"]
    options += [f"{name}={case.adapter}" for name, case in cases.items() if case.adapter]
    with (
        Server(mixture, options, work / "lora.log", work) as ours,
        Server(mixture, [*options, *REFERENCE], work / "lora-slow.log", work) as reference,
    ):
        yield ours, reference


def extend(server, model, prompt=PROMPT, new_tokens=NEW_TOKENS):
    asking = copy.copy(server)
    asking.post = partial(server.post, model=model)
    tokens, logprobs = asking.extend(prompt, new_tokens)
    return tokens, torch.tensor(logprobs)


@torch.no_grad()
def in_float32(case, tokens):
    logprobs = case.model(torch.tensor([tokens])).logits[0].log_softmax(dim=-1)
    return logprobs[range(len(tokens) - 1), tokens[1:]]


def faults(model, answer, slow, cases):
    """By the median, since rounding gives a few tokens other experts.

    Both servers use vLLM's LoRA kernels. So the reference must also be far nearer to float32 with
    this adapter than with any other, or none.
    """
    tokens, logprobs = answer
    reference = extend(slow, model, tokens, 1)[1][:-1]
    exact = {name: in_float32(case, tokens) for name, case in cases.items()}
    for name, part in PARTS.items():
        difference = (logprobs - reference)[part].abs().median()
        gaps = {key: (reference - values)[part].abs().median() for key, values in exact.items()}
        rounding, nearest = gaps.pop(model), min(gaps.values())
        report = (
            f"{model}, {name}: {difference:.4f} from the reference backend, which is "
            f"{rounding:.4f} from float32, and {nearest:.4f} from the nearest other model"
        )
        print(report)
        if not (difference <= 2 * rounding and 4 * rounding <= nearest):
            yield report


@pytest.mark.parametrize("model", MODELS)
def test_a_request_alone(servers, cases, model):
    ours, slow = servers
    assert list(faults(model, extend(ours, model), slow, cases)) == []
    signs = "experts run in its grouped kernels", "Compiling a graph", "Graph capturing finished"
    assert [sign for sign in signs if sign not in ours.log] == [], ours.log


def test_adapters_share_a_batch_with_the_base(servers, cases):
    ours, slow = servers
    models, steps = MODELS * 2, "vllm:iteration_tokens_total_count"
    before = ours.metric(steps)
    with ThreadPoolExecutor(len(models)) as pool:
        answers = list(pool.map(partial(extend, ours), models))
    asked = zip(models, answers, strict=True)
    assert [fault for pair in asked for fault in faults(*pair, slow, cases)] == []
    assert 0 < ours.metric(steps) - before < len(models) * NEW_TOKENS / 2, "they ran apart"
