"""`vllm serve`, as a user starts it, over HTTP on the loopback address."""

import http.client
import json
import subprocess
import sys
import time

import torch

from tests.integration.checkpoints import PROMPT, VOCABULARY, assert_matches_transformers
from tests.integration.processes import PATIENCE, kill_tree

OPTIONS = (
    "--quantization nvfp4_tl --host 127.0.0.1 --dtype float32 --enforce-eager "
    "--skip-tokenizer-init --max-model-len 64 --max-num-seqs 2 --max-num-batched-tokens 64 "
    f"--max-logprobs {VOCABULARY} --kv-cache-memory-bytes 67108864 --gpu-memory-utilization 0.05"
)


def post(port, path, body):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
    try:
        connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        text = response.read()
    finally:
        connection.close()
    assert response.status == 200, text
    return json.loads(text)


def post_once_up(server, port, path, body):
    """The reply, or None if the server ends or never listens."""
    deadline = time.monotonic() + PATIENCE
    while server.poll() is None and time.monotonic() < deadline:
        try:
            return post(port, path, body)
        except ConnectionError:
            time.sleep(0.5)
    return None


def test_completions(environment, quantized, port, tmp_path):
    folder, log = quantized("qwen3"), tmp_path / "server.log"
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(folder)]
    command += [*OPTIONS.split(), "--port", str(port)]
    command += ["--additional-config", '{"nvfp4_tl": {"backend": "reference"}}']
    request = {"prompt": PROMPT, "max_tokens": 1, "prompt_logprobs": VOCABULARY}
    environment = environment | {"TORCHDYNAMO_DISABLE": "1"}  # the sampler is slow to compile
    with log.open("w") as output:
        server = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
    try:
        reply = post_once_up(server, port, "/v1/completions", request)
    finally:
        kill_tree(server.pid)
        server.wait()

    assert reply is not None, log.read_text()
    steps = reply["choices"][0]["prompt_logprobs"][1:]
    logprobs = [[step[str(token)]["logprob"] for token in range(VOCABULARY)] for step in steps]
    assert_matches_transformers((PROMPT[:-1], torch.tensor(logprobs)), folder)
    assert log.read_text().count("nvfp4_tl uses the reference backend") == 1
