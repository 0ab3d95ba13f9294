import json
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.nvfp4_linear.checkpoint.samples import OTHER_TOOLS
from tests.weight_tools.support import contents, llama_tensors, write_model
from weight_tools.cli import main


class Result(NamedTuple):
    status: int
    stdout: str
    stderr: str


@pytest.fixture
def work(tmp_path, monkeypatch):
    """An empty current folder."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def source(work):
    return write_model(work / "tiny", llama_tensors())


@pytest.fixture
def run(work, capsys):
    """Run `weight_tools` in this process. Anything that would be a traceback fails the test."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, arguments)))
        return Result(stop.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def quantize(run):
    """Run `weight_tools quantize`, expect success, and give what it printed."""

    def quantize(*arguments):
        result = run("quantize", *arguments)
        assert result.status == 0, result.stderr
        return result.stdout

    return quantize


@pytest.fixture
def convert(run, work):
    """Run `weight_tools convert`, expect success, and give the new folder."""

    def convert(source, target):
        output = work / f"{Path(source).name}-{target}"
        result = run("convert", source, "-o", output, "--format", target)
        assert result.status == 0, result.stderr
        return output

    return convert


@pytest.fixture
def faults(run):
    """Run `weight_tools verify`, and give each layer at fault with its message."""

    def faults(folder):
        result = run("verify", folder, "--json")
        verdict = json.loads(result.stdout)
        assert result.status == bool(verdict["faults"]) != verdict["ok"]
        return {fault["layer"]: fault["message"] for fault in verdict["faults"]}

    return faults


@pytest.fixture
def sample(work, convert):
    """A copy of a checkpoint from another tool; "ours" is one of them in our format."""

    def sample(name):
        if name == "ours":
            return convert(OTHER_TOOLS / "modelopt_w4a4_kv", "nvfp4_tl")
        return Path(shutil.copytree(OTHER_TOOLS / name, work / name))

    return sample


@pytest.fixture
def refusal(run, work):
    """Run a command, expect one line of error and no change on disk, and give that line."""

    def refusal(*arguments, command="quantize"):
        before = contents(work)
        result = run(command, *arguments)
        assert (result.status, result.stdout) == (1, "")
        assert contents(work) == before
        message = result.stderr.splitlines()[-1]
        assert message.startswith("error: ")
        return message

    return refusal
