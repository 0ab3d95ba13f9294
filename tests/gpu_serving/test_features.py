"""Features that the CPU engine's tests hold to float32, on a Hopper GPU with vLLM's defaults."""

import contextlib
import json
import random

import pytest
import torch

from nvfp4_linear.quantize import quantize
from tests.gpu_serving.server import Server
from tests.integration.checkpoints import dequantized_model, write_original, write_quantized
from tests.integration.fp8_experts import with_scales_as_vllm_loads_them, write_tiled

pytestmark = pytest.mark.hopper

PROMPT = random.Random(0).choices(range(32), k=36)
NEW_TOKENS = 27
HEAD = ["--additional-config", json.dumps({"nvfp4_tl": {"quantize_lm_head": True}})]
FAMILIES = {
    "deepseek_v3": {"qk_nope_head_dim": 128, "v_head_dim": 128},  # MLA's only sizes on a GPU
    "gpt_oss": {"head_dim": 64},
    "llama4_text": {},
    "qwen3": {},  # with a quantized head
}
OPTIONS = {"qwen3": HEAD, "fp8_cache": ["--kv-cache-dtype", "fp8"]}


@pytest.fixture(scope="module")
def served(work):
    """Each case's server, and its model in float32.

    The other tools' samples will not do: vLLM's cache kernel hangs on their one KV head of 16.
    """
    folders = {}
    for family, sizes in FAMILIES.items():
        floats = write_original(work / f"{family}-floats", family, **sizes)
        folders[family] = write_quantized(floats, work / family)
    folders["fp8_cache"] = folders["qwen3"]
    tiled = write_tiled(work / "tiled")
    folders["fp8_experts"] = with_scales_as_vllm_loads_them(tiled, work / "fp8", torch.clone)
    with contextlib.ExitStack() as stack:
        cases = {}
        for name, folder in folders.items():
            options = ["--skip-tokenizer-init", "--max-model-len", "64", *OPTIONS.get(name, [])]
            server = stack.enter_context(Server(folder, options, work / f"{name}.log", work))
            cases[name] = server, dequantized_model(folder)
        head = cases["qwen3"][1].lm_head
        head.weight = torch.nn.Parameter(quantize(head.weight).dequantize())
        yield cases


@torch.no_grad()
def logprobs_of(model, tokens):
    logits = model(torch.tensor([tokens]), use_cache=False).logits[0]
    return logits.float().log_softmax(dim=-1)[range(len(tokens) - 1), tokens[1:]]


@pytest.mark.parametrize("name", FAMILIES)
def test_it_is_as_near_to_float32_as_transformers_is_in_bfloat16(served, name):
    """By the median, since rounding gives a few tokens other experts."""
    server, model = served[name]
    tokens, logprobs = server.extend(PROMPT, NEW_TOKENS)
    exact = logprobs_of(model, tokens)
    error = (torch.tensor(logprobs) - exact).abs()
    rounding = (logprobs_of(model.bfloat16(), tokens) - exact).abs().median()
    prefill, decoding = error[:-NEW_TOKENS].median(), error[-NEW_TOKENS:].median()
    print(f"{name}: {prefill:.4f} and {decoding:.4f} from float32; transformers is {rounding:.4f}")
    assert max(prefill, decoding) <= 2 * rounding
    assert "uses the hopper backend" in server.log


@pytest.mark.parametrize("name", ["fp8_cache", "fp8_experts"])
def test_beside_vllms_fp8_kernels(served, name):
    """They round to 3 bits, so the error is held to a sixteenth of the log-probabilities' range."""
    server, model = served[name]
    tokens, logprobs = server.extend(PROMPT, NEW_TOKENS)
    exact = logprobs_of(model, tokens)
    error, spread = (torch.tensor(logprobs) - exact).abs().mean(), exact.max() - exact.min()
    print(f"{name}: {error:.4f} from float32, in a range of {spread:.4f}")
    assert error <= spread / 16
    assert "uses the hopper backend" in server.log
