"""Interrupting a run, and resuming it."""

import errno
import itertools
import json
import os
import signal
import subprocess
import sys
from dataclasses import replace

import pytest

from tests.weight_tools.storage import killer
from tests.weight_tools.support import contents, llama_tensors, write_model
from weight_tools.rewrite import from_floats
from weight_tools.storage import writer
from weight_tools.storage.job import run_job
from weight_tools.storage.writer import Writer

STAGE = ".tiny-nvfp4.incomplete"


@pytest.fixture
def unbroken(quantize, source, work):
    """The report and the files of a run that nothing interrupts."""
    report = json.loads(quantize(source, "-o", "unbroken", "--json"))
    return report, contents(work / "unbroken")


@pytest.fixture
def interrupt(run, monkeypatch):
    """Run a command whose write of this number raises `error`."""

    def interrupt(number, error, *arguments):
        count, write = itertools.count(1), Writer.write

        def failing(self, name, values):
            if next(count) == number:
                raise error
            write(self, name, values)

        with monkeypatch.context() as patch:
            patch.setattr(Writer, "write", failing)
            result = run(*arguments)
        assert result.status != 0
        return result.stderr

    return interrupt


def resume(quantize, work, unbroken):
    """Finish the run, check it against the unbroken one, and give the steps that it kept."""
    report = json.loads(quantize("tiny", "--json"))
    assert contents(work / "tiny-nvfp4") == unbroken[1]
    assert report["weight_error"] == unbroken[0]["weight_error"]
    assert not (work / STAGE).exists()
    return report["resumed_steps"]


@pytest.mark.parametrize(("write", "kept"), [(1, 0), (4, 3), (7, 5), (21, 7), (47, 12)])
def test_ctrl_c_then_the_same_command(interrupt, quantize, work, unbroken, write, kept):
    interrupt(write, KeyboardInterrupt, "quantize", "tiny")
    assert not (work / "tiny-nvfp4").exists()
    assert resume(quantize, work, unbroken) == kept


def test_a_full_disk_says_how_to_resume(interrupt, quantize, work, unbroken):
    message = interrupt(21, OSError(errno.ENOSPC, "No space left"), "quantize", "tiny")
    assert "No space left. Mend that and run the same command to resume" in message
    assert not list((work / STAGE).rglob("config.json"))
    assert resume(quantize, work, unbroken) == 7


def test_what_a_power_cut_lost_is_done_again(interrupt, quantize, work, unbroken):
    interrupt(47, KeyboardInterrupt, "quantize", "tiny")
    for file, lost in (("journal", 5), ("model/model.safetensors", 9000)):
        os.truncate(work / STAGE / file, (work / STAGE / file).stat().st_size - lost)
    assert 0 < resume(quantize, work, unbroken) < 11


@pytest.mark.parametrize(
    "options", [["--method", "rtn"], ["--ignore", "o_proj"], ["--format", "modelopt"]]
)
def test_a_run_with_other_options_starts_afresh(interrupt, quantize, work, unbroken, options):
    interrupt(21, KeyboardInterrupt, "quantize", "tiny", *options)
    assert resume(quantize, work, unbroken) == 0


def test_so_does_one_whose_source_has_changed(interrupt, quantize, source, work, unbroken):
    write_model(source, {name: -tensor for name, tensor in llama_tensors().items()})
    interrupt(21, KeyboardInterrupt, "quantize", "tiny")
    write_model(source, llama_tensors())
    assert resume(quantize, work, unbroken) == 0


def test_convert_resumes_too(interrupt, convert, run, sample, work):
    arguments = "convert", sample("ct_w4a4_kv"), "-o", "out", "--format", "modelopt"
    interrupt(30, KeyboardInterrupt, *arguments)
    assert "Resumed" in run(*arguments).stdout
    assert contents(work / "out") == contents(convert("ct_w4a4_kv", "modelopt"))


def test_several_workers_write_the_same_bytes(quantize, source, work, monkeypatch):
    monkeypatch.setattr(writer, "SHARD_BYTES", 5000)
    quantize(source, "-o", "one")
    monkeypatch.setattr(
        from_floats, "run_job", lambda j, *rest: run_job(replace(j, workers=4), *rest)
    )
    quantize(source, "-o", "four")
    assert contents(work / "four") == contents(work / "one")


@pytest.mark.parametrize(
    ("number", "method", "status"),
    [
        (signal.SIGTERM, "writer.Writer.finish", 128 + signal.SIGTERM),
        (signal.SIGKILL, "output.Journal.add", -signal.SIGKILL),
        (signal.SIGKILL, "output.Output.flush", -signal.SIGKILL),
    ],
)
def test_a_signal_leaves_nothing_that_looks_finished(
    quantize, source, work, unbroken, number, method, status
):
    code = (
        "import signal, weight_tools.cli; from weight_tools.storage import output, writer;"
        f"{method} = lambda *_: signal.raise_signal({number});"
        "weight_tools.cli.main()"
    )
    before = contents(source)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", code, "quantize", "tiny"]
    assert subprocess.run(command, env=environment).returncode == status
    assert contents(source) == before
    assert {path.parent.name for path in work.rglob("config.json")} == {"tiny", "unbroken"}
    assert resume(quantize, work, unbroken) == (0 if "Journal" in method else 13)


def test_a_kill_at_any_point_leaves_only_whole_models(quantize, source, work, unbroken):
    quantize(source, "-o", "old", "--method", "rtn")
    before, old, new = contents(source), contents(work / "old"), unbroken[1]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, killer.__file__, "tiny", "old", "kills"]
    subprocess.run(command, env=environment, check=True)
    assert contents(source) == before
    kills = list((work / "kills").iterdir())
    assert len(kills) > 15
    for folder in kills:
        models = [contents(config.parent) for config in folder.rglob("config.json")]
        assert models
        assert all(model in (old, new) for model in models)
        quantize(source, "-o", folder / "out", "--overwrite")
        assert list(folder.iterdir()) == [folder / "out"]
        assert contents(folder / "out") == new
