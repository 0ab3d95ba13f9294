"""A `vllm serve` process on the loopback address."""

import contextlib
import http.client
import json
import os
import socket
import subprocess
import sys
import time

from tests.integration.processes import HERE, PATIENCE, kill_tree

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EAGER = ["--enforce-eager"]
# Small enough that several servers share one GPU.
OPTIONS = (
    "--quantization nvfp4_tl --host 127.0.0.1 --max-model-len 512 --max-num-seqs 8 "
    "--gpu-memory-utilization 0.05 --kv-cache-memory-bytes 268435456"
)


def settings(**values):
    return ["--additional-config", json.dumps({"nvfp4_tl": values})]


REFERENCE = [*EAGER, *settings(backend="reference")]


class Server:
    """Starts at once, so that several can start together. A request waits until it listens."""

    def __init__(self, model, options, log, cache):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self._log = log
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model)]
        command += [*OPTIONS.split(), "--port", str(self.port), *options]
        paths = [os.environ.get("PYTHONPATH"), str(HERE.parents[1])]
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "VLLM_SERVER_DEV_MODE": "1",  # for pausing, sleeping and calling the worker
            "VLLM_CACHE_ROOT": str(cache),
            "VLLM_HOST_IP": "127.0.0.1",
            "VLLM_NO_USAGE_STATS": "1",
        }
        with log.open("w") as output:
            self._process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)

    @property
    def log(self):
        return self._log.read_text()

    def stop(self):
        kill_tree(self._process.pid)
        self._process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def post(self, path, **body):
        with self._request("POST", path, body) as response:
            return json.loads(response.read() or "null")

    def post_and_hang_up(self, path, **body):
        """Cancel a streamed request once its first token has come."""
        with self._request("POST", path, body) as response:
            assert "choices" in json.loads(response.readline().removeprefix(b"data: "))

    def call(self, method):
        """Call a method of the worker."""
        reply = self.post("/collective_rpc", method=method)
        return reply and reply["results"][0]

    def metric(self, name):
        with self._request("GET", "/metrics", {}) as response:
            lines = response.read().decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name + "{"))

    def wait_until_idle(self):
        """Until the engine has no request left, cancelled ones included."""
        assert self.post("/pause?mode=wait&clear_cache=false")["status"] == "paused"
        self.post("/resume")

    @contextlib.contextmanager
    def _request(self, verb, path, body):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        with contextlib.closing(connection):
            self._connect(connection)
            connection.request(verb, path, json.dumps(body), {"Content-Type": "application/json"})
            with connection.getresponse() as response:
                assert response.status == 200, f"{response.read()}\n{self.log[-4000:]}"
                yield response

    def _connect(self, connection):
        deadline = time.monotonic() + PATIENCE
        while self._process.poll() is None and time.monotonic() < deadline:
            try:
                return connection.connect()
            except ConnectionRefusedError:
                time.sleep(0.5)
        raise AssertionError(f"the server ended or never listened\n{self.log}")

    def answer(self, question):
        messages = [{"role": "user", "content": question}]
        reply = self.post("/v1/chat/completions", messages=messages, max_tokens=32, temperature=0)
        return reply["choices"][0]["message"]["content"]

    def extend(self, prompt, new_tokens):
        """The prompt's tokens and the new ones, and the log-probability of all but the first."""
        settings = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
        settings |= {"max_tokens": new_tokens, "logprobs": 0, "prompt_logprobs": 0}
        settings |= {"return_tokens_as_token_ids": True}  # which needs no tokenizer
        [choice] = self.post("/v1/completions", prompt=prompt, **settings)["choices"]
        tokens = choice["prompt_token_ids"]
        steps = zip(tokens[1:], choice["prompt_logprobs"][1:], strict=True)
        logprobs = [step[str(token)]["logprob"] for token, step in steps]
        return tokens + choice["token_ids"], logprobs + choice["logprobs"]["token_logprobs"]
