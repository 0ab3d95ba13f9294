"""`weight_tools doctor`."""

import json
from importlib import metadata

import pytest
import torch

from nvfp4_linear.backends import BACKENDS, choose_backend
from nvfp4_linear.errors import CompileError
from tests.nvfp4_linear.backends.support import Toy, register
from weight_tools.gpu import diagnosis, installation, probes
from weight_tools.gpu.isolation import Outcome
from weight_tools.gpu.problems import Problem


@pytest.fixture
def doctor(run):
    def doctor(*arguments):
        result = run("doctor", "--json", *arguments)
        report = json.loads(result.stdout)
        assert result.status == bool(report["problems"]) != report["ok"]
        return report

    return doctor


@pytest.fixture
def in_process(monkeypatch):
    """A machine with a sound TileLang and no GPU, whose self-checks see the tests' backends."""

    def isolated(function, *arguments, seconds):
        try:
            return Outcome(function(*arguments))
        except Exception as error:
            return Outcome(failure=f"{type(error).__name__}: {error}")

    monkeypatch.setattr(diagnosis, "isolated", isolated)
    monkeypatch.setattr(probes, "list_gpus", list)
    monkeypatch.setattr(diagnosis, "check_tilelang", lambda *_: ("", None))
    monkeypatch.setattr(installation, "_driver", lambda: None)


def test_this_machine(doctor, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "a secret")
    monkeypatch.setenv("NVFP4_TL_WORD", "plain")
    report = doctor()
    assert report["problems"] == []
    assert report["machine"]["packages"]["tilelang"] == metadata.version("tilelang")
    assert report["machine"]["variables"]["NVFP4_TL_WORD"] == "plain"
    assert "a secret" not in json.dumps(report)
    state = report["devices"][0]
    assert list(state["backends"]) == list(BACKENDS)
    device = torch.device(state["device"]["device"])
    assert state["chosen"] == {
        setting: choose_backend(device, activations=setting).backend.name
        for setting in state["chosen"]
    }


def test_a_broken_backend_is_a_problem_and_the_next_is_chosen(doctor, run, in_process, monkeypatch):
    register(monkeypatch, Toy("fast", broken=[torch.float16]), Toy("slower"))
    assert doctor()["devices"][0]["chosen"]["auto"] == "fast"

    report = doctor("--dtype", "float16")
    [state] = report["devices"]
    assert state["backends"]["fast"]["settings"] == dict.fromkeys(["auto", "a16", "fp8"], "fails")
    assert list(state["chosen"].values()) == ["slower", "slower", "slower", "reference"]
    assert len(report["problems"]) == 3

    text = run("doctor", "--dtype", "float16").stdout
    assert (
        "fast with fp8 activations in float16 on cpu: KernelError: The kernel fast_kernel" in text
    )
    assert "hopper        needs an NVIDIA GPU" in text


@pytest.mark.parametrize(
    "cause, remedy",
    [
        ("Unsupported target for gemm: cuda -arch=sm_120", "TileLang is too old"),
        ("[Errno 2] No such file or directory: '/no/bin/nvcc'", "nvcc is missing"),
        ("Failed to automatically detect CUDA installation.", "nvcc is missing"),
        ("nvcc fatal   : Failed to preprocess host compiler properties.", "g++ is missing"),
        ("nvcc fatal   : Unsupported gpu architecture 'sm_121a'", "nvcc is older"),
        ("\x1b[2J something new", "Please report it"),
    ],
)
def test_each_known_failure_has_its_remedy(run, in_process, monkeypatch, cause, remedy):
    def warm_up(*_):
        raise CompileError(f"It needs g++ and nvcc. The cause: {cause}")

    register(monkeypatch, toy := Toy("fast"))
    monkeypatch.setattr(toy, "warm_up", warm_up)
    result = run("doctor")
    assert result.status == 1
    assert f"Remedy        {remedy}" in result.stdout
    assert "\x1b" not in result.stdout


def test_without_tilelang_no_kernel_is_said_to_work(doctor, in_process, monkeypatch):
    register(monkeypatch, toy := Toy("fast"))
    monkeypatch.setattr(diagnosis, "check_tilelang", lambda *_: (None, Problem("TileLang", "", "")))
    [state] = doctor()["devices"]
    assert set(state["backends"]["fast"]["settings"].values()) == {"not checked"}
    assert set(state["chosen"].values()) == {"reference"}
    assert not toy.checks


def test_a_driver_without_a_gpu_is_a_problem(doctor, in_process, monkeypatch):
    monkeypatch.setattr(installation, "_driver", lambda: "NVIDIA 580.1")
    [problem] = doctor()["problems"]
    assert "finds no GPU, though the driver NVIDIA 580.1 is loaded" in problem["cause"]


def test_one_gpu_of_each_kind_is_checked(doctor, in_process, monkeypatch):
    gpus = [
        {"device": f"cuda:{index}", "name": "A GPU", "arch": arch, "memory_bytes": 1}
        for index, arch in enumerate(["gfx942", "gfx942", "sm_89"])
    ]
    checked = []
    monkeypatch.setattr(probes, "list_gpus", lambda: gpus)
    monkeypatch.setattr(probes, "self_check", lambda *arguments: checked.append(arguments))
    assert doctor()["gpus"] == gpus
    assert checked == [
        *(("mi300", "cuda:0", "bfloat16", setting) for setting in ("auto", "a16", "fp8")),
        *(("mma", "cuda:2", "bfloat16", setting) for setting in ("auto", "a16", "fp8")),
    ]
