import errno
import os
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from tests.weight_tools.support import contents
from weight_tools.folder.writer import Writer


def test_an_existing_output_is_kept(quantize, refusal, source):
    quantize(source)
    assert "tiny-nvfp4 already exists" in refusal(source, "--method", "rtn")


def test_a_file_in_the_way_is_kept(refusal, source, work):
    (work / "notes").write_text("mine")
    assert "notes already exists" in refusal(source, "-o", "notes")
    assert "notes/out was not written" in refusal(source, "-o", "notes/out")


def test_an_empty_folder_may_be_filled_unless_it_is_the_current_one(
    quantize, refusal, source, work, monkeypatch
):
    (work / "empty").mkdir()
    monkeypatch.chdir("empty")
    assert "the current folder" in refusal(source, "-o", ".")
    monkeypatch.chdir(work)
    quantize(source, "-o", "empty")
    assert sorted(contents(work / "empty")) == ["config.json", "model.safetensors"]


@pytest.mark.parametrize("output", ["tiny", "tiny/out", "link/out", "absent/../tiny/out"])
def test_an_output_inside_the_source_is_refused(refusal, source, work, output):
    (work / "link").symlink_to(source)
    assert "inside the source" in refusal(source, "-o", output)


def test_an_output_that_appears_meanwhile_is_kept(run, source, work, monkeypatch):
    def another_run_finishes(_):
        (work / "out").mkdir()
        (work / "out/theirs").write_text("theirs")

    monkeypatch.setattr(Writer, "finish", another_run_finishes)
    assert run("quantize", source, "-o", "out").status == 1
    assert contents(work / "out") == {"theirs": b"theirs"}


def test_the_output_gets_ordinary_permissions(quantize, source, work):
    quantize(source)
    assert (work / "tiny-nvfp4").stat().st_mode == source.stat().st_mode


def test_space_is_checked_first(refusal, source, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    assert "its disk has 1.0 kB free" in refusal(source)


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_fails_midway_leaves_nothing(refusal, source, monkeypatch, number):
    monkeypatch.setattr(Writer, "write", Mock(side_effect=OSError(number, os.strerror(number))))
    assert os.strerror(number) in refusal(source)


def test_ctrl_c_leaves_nothing(run, source, work, monkeypatch):
    before = contents(work)
    monkeypatch.setattr(Writer, "finish", Mock(side_effect=KeyboardInterrupt))
    assert run("quantize", source).status != 0
    assert contents(work) == before


def run_until_signal(number, source):
    """Run the command in a process that signals itself once every tensor is written."""
    code = (
        "import signal, weight_tools.cli, weight_tools.folder.writer as writer;"
        f"writer.Writer.finish = lambda _: signal.raise_signal({number});"
        "weight_tools.cli.main()"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", code, "quantize", source]
    return subprocess.run(command, env=environment).returncode


def test_sigterm_leaves_nothing(source, work):
    before = contents(work)
    assert run_until_signal(signal.SIGTERM, source) == 128 + signal.SIGTERM
    assert contents(work) == before


def test_sigkill_leaves_nothing_that_looks_finished(quantize, source, work):
    before = contents(source)
    assert run_until_signal(signal.SIGKILL, source) == -signal.SIGKILL
    assert contents(source) == before
    assert list(work.rglob("config.json")) == [source / "config.json"]
    assert [path for path in work.iterdir() if not path.name.startswith(".")] == [source]
    quantize(source)
