from typing import NamedTuple

import pytest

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
def refusal(run, work):
    """Run `weight_tools quantize`, expect one line of error and no change on disk, and give it."""

    def refusal(*arguments):
        before = contents(work)
        result = run("quantize", *arguments)
        assert (result.status, result.stdout) == (1, "")
        assert contents(work) == before
        message = result.stderr.splitlines()[-1]
        assert message.startswith("error: ")
        return message

    return refusal
