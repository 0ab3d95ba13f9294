"""Many requests of mixed lengths, some cancelled, against `vllm serve` on a Hopper GPU."""

import math
import random
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tests.gpu_serving.server import Server

pytestmark = pytest.mark.hopper

SETTLING, REQUESTS, CLIENTS = 200, 2000, 48
OPTIONS = ["--max-num-seqs", "32", "--max-num-batched-tokens", "1024"]
OPTIONS += ["--worker-extension-cls", "tests.gpu_serving.probe.Probe"]
ALLOWED_GROWTH = {"tensors": 1, "reserved": 32, "host": 64}  # MiB; the last two move in chunks
CLAMPED = -9999  # what the server reports for a log-probability of minus infinity


def make_request(server, seed):
    """One in ten hangs up after its first token. Lengths are even on a log scale."""
    draw = random.Random(seed)
    prompt = draw.choices(range(100, 40_000), k=round(400 ** draw.random()))
    body = {"prompt": prompt, "ignore_eos": True, "temperature": 0, "logprobs": 0}
    if seed % 10 == 0:
        server.post_and_hang_up("/v1/completions", max_tokens=100, stream=True, **body)
        return
    new_tokens = round(64 ** draw.random())
    [choice] = server.post("/v1/completions", max_tokens=new_tokens, **body)["choices"]
    logprobs = choice["logprobs"]["token_logprobs"]
    assert len(logprobs) == new_tokens
    assert all(math.isfinite(value) and CLAMPED < value <= 0 for value in logprobs), logprobs


def run_requests(server, seeds):
    """Gives the answer to one more request made alone, and the memory in use after it."""
    with ThreadPoolExecutor(CLIENTS) as clients:
        list(clients.map(partial(make_request, server), seeds))
    server.wait_until_idle()
    answer = server.extend(list(range(100, 150)), 8)
    server.wait_until_idle()
    return answer, server.call("memory_in_use")


def test_a_soak(quantized, work):
    with Server(quantized, OPTIONS, work / "soak.log", work) as server:
        server.wait_until_idle()
        started = len(server.log)
        first_answer, before = run_requests(server, range(SETTLING))
        start = time.monotonic()
        last_answer, after = run_requests(server, range(SETTLING, SETTLING + REQUESTS))
        print(f"{REQUESTS} requests in {time.monotonic() - start:.0f} s; MiB {before} to {after}")
        log = server.log

    assert last_answer == first_answer
    assert all(after[name] - before[name] <= limit for name, limit in ALLOWED_GROWTH.items())
    lines = log[started:].splitlines()
    assert not [line for line in lines if " ERROR " in line or "Traceback" in line]
    print(*(line for line in lines if "during inference" in line), sep="\n")  # vLLM's own, too
    assert not [line for line in lines if "tilelang" in line.lower()]
    assert "nvfp4_tl uses the hopper backend" in log
    assert "Kernel JIT monitor activated" in log  # which reports any late compile by TileLang
