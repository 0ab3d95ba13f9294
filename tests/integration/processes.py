"""Run vLLM in other processes, on the CPU shim, so that pytest's own process never imports it."""

import contextlib
import functools
import itertools
import multiprocessing
import multiprocessing.forkserver
import os
import pickle
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

HERE = Path(__file__).parent
PATIENCE = 600  # seconds after which a process counts as hung


def shim_environment(scratch: Path, bytecode: Path) -> dict[str, str]:
    """This process's environment, changed so that vLLM runs on the CPU and talks only to itself."""
    paths = [HERE / "cpu_shim", HERE.parents[1], os.environ.get("PYTHONPATH")]
    environment = {name: value for name, value in os.environ.items() if "VLLM_" not in name}
    if environment.pop("PYTHONDONTWRITEBYTECODE", None):  # importing vLLM would take minutes
        environment.setdefault("PYTHONPYCACHEPREFIX", str(bytecode))
    return environment | {
        "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
        "CUDA_VISIBLE_DEVICES": "-1",  # with "", vLLM expects a GPU later and keeps Triton on
        "OMP_NUM_THREADS": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "VLLM_CACHE_ROOT": str(scratch / "cache"),
        "VLLM_CONFIG_ROOT": str(scratch / "config"),
    }


def kill_tree(pid: int) -> None:
    """End a process that we started, and its descendants."""
    try:
        process = psutil.Process(pid)
        family = [*process.children(recursive=True), process]
    except psutil.NoSuchProcess:
        return
    for member in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()


@dataclass
class Outcome:
    log: str
    returned: Any = None
    raised: str | None = None

    @property
    def value(self):
        assert self.raised is None, f"{self.raised}\n{self.log}"
        return self.returned

    @property
    def refusal(self):
        assert self.raised is not None, f"nothing was refused\n{self.log}"
        return self.raised


class Runner:
    """Calls each function in a new fork of one process, which has paid for importing vLLM."""

    def __init__(self, environment: dict[str, str], scratch: Path):
        self.files = (scratch / f"call-{number}" for number in itertools.count())
        self.context = multiprocessing.get_context("forkserver")
        self.context.set_forkserver_preload(["tests.integration.preload"])
        in_one_process = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
        with mock.patch.dict(os.environ, environment | in_one_process, clear=True):
            multiprocessing.forkserver.ensure_running()

    def __call__(self, function, *args, **kwargs) -> Outcome:
        return self.together(functools.partial(function, *args, **kwargs))[0]

    def together(self, *calls) -> list[Outcome]:
        """Make several calls at once, a process each."""
        files = [next(self.files) for _ in calls]
        processes = [
            self.context.Process(target=_call, args=(call, file))
            for call, file in zip(calls, files, strict=True)
        ]
        try:
            for process in processes:
                process.start()
            for process in processes:
                process.join(PATIENCE)
        finally:
            for process in processes:
                if process.is_alive():
                    kill_tree(process.pid)
        return list(map(_outcome, files))


def _call(call, file: Path) -> None:
    with file.with_suffix(".log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    try:
        result = {"returned": call()}
    except Exception as error:
        traceback.print_exc()
        result = {"raised": str(error)}
    file.write_bytes(pickle.dumps(result))
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)  # an engine's threads would keep the process alive


def _outcome(file: Path) -> Outcome:
    log = file.with_suffix(".log").read_text()
    assert file.exists(), f"the process died or hung\n{log}"
    return Outcome(log, **pickle.loads(file.read_bytes()))
