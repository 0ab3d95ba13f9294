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
import torch

from tests.weight_tools.storage import killer
from tests.weight_tools.support import contents, llama_tensors, write_model, write_pickled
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


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (torch.OutOfMemoryError("CUDA out of memory. Tried to"), "The GPU failed: CUDA out of"),
        (torch.AcceleratorError("CUDA error: uncorrectable ECC error"), "The GPU failed"),
        (MemoryError(), "ran out of memory"),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), "ran out of memory"),
        (OSError(errno.ESTALE, "Stale file handle"), "Stale file handle"),
    ],
)
def test_no_failure_of_the_machine_loses_work(interrupt, quantize, work, unbroken, error, expected):
    *_, kept, message = interrupt(21, error, "quantize", "tiny").splitlines()
    assert expected in message
    assert f"are kept in {work / STAGE}" in kept
    interrupt(1, error, "quantize", "tiny")  # nor does a second, before any new step
    assert resume(quantize, work, unbroken) == 7


def test_nor_does_a_bug(interrupt, quantize, work, unbroken):
    with pytest.raises(KeyError):
        interrupt(21, KeyError, "quantize", "tiny")
    assert resume(quantize, work, unbroken) == 7


def test_the_cpu_may_finish_what_a_gpu_began(interrupt, quantize, work, unbroken, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(from_floats, "best_device", lambda: "cpu:0")  # to the job, another device
        interrupt(21, torch.OutOfMemoryError(), "quantize", "tiny")
    assert resume(quantize, work, unbroken) == 7


@pytest.fixture
def meanwhile(run, monkeypatch):
    """Run a command, calling `change` before its write of this number. Gives its error."""

    def meanwhile(number, change, *arguments):
        count, write = itertools.count(1), Writer.write

        def changing(self, name, values):
            if next(count) == number:
                change()
            write(self, name, values)

        with monkeypatch.context() as patch:
            patch.setattr(Writer, "write", changing)
            result = run(*arguments)
        assert result.status == 1
        return result.stderr.splitlines()[-1]

    return meanwhile


@pytest.mark.parametrize("write", [write_model, write_pickled])
@pytest.mark.parametrize("number", [2, 21, 47])
def test_a_source_that_changes_is_never_mixed(meanwhile, quantize, work, write, number):
    """Only one tensor changes, and every file keeps its size and its mtime."""
    tensors, name = llama_tensors(), "lm_head.weight"
    source = write(work / "tiny", tensors, shards=2)

    def change():
        times = {path: path.stat().st_mtime_ns for path in source.iterdir()}
        write(source, tensors | {name: -tensors[name]}, shards=2)
        for path, time in times.items():
            os.utime(path, ns=(time, time))

    assert "changed while it was read" in meanwhile(number, change, "quantize", "tiny")
    assert not (work / "tiny-nvfp4").exists()
    quantize(source), quantize(source, "-o", "fresh")
    assert contents(work / "tiny-nvfp4") == contents(work / "fresh")


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json"])
def test_its_other_files_count_too(meanwhile, sample, name):
    (path := sample("ct_w4a16") / name).with_name("tokenizer.json").write_text("{}")
    arguments = "convert", path.parent, "-o", "out", "--format", "bf16"
    assert f"{name} changed" in meanwhile(5, lambda: path.write_text("{ }"), *arguments)


def test_a_source_that_goes_away_and_comes_back_loses_no_work(meanwhile, quantize, work, unbroken):
    weights = work / "tiny/model.safetensors"
    meanwhile(21, lambda: weights.rename("away"), "quantize", "tiny")
    (work / "away").rename(weights)
    assert resume(quantize, work, unbroken) == 8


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


def test_or_its_tokenizer_which_bears_on_the_text_that_it_writes(interrupt, run, source):
    (source / "chat_template.jinja").write_text("old")
    interrupt(21, KeyboardInterrupt, "quantize", "tiny")
    (source / "chat_template.jinja").write_text("newer")
    result = run("quantize", "tiny", "--json")
    assert json.loads(result.stdout)["resumed_steps"] == 0
    assert "starts anew" in result.stderr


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
        (signal.SIGKILL, "journal.Journal.add", -signal.SIGKILL),
        (signal.SIGKILL, "output.Output.flush", -signal.SIGKILL),
    ],
)
def test_a_signal_leaves_nothing_that_looks_finished(
    quantize, source, work, unbroken, number, method, status
):
    code = (
        "import signal, weight_tools.cli; from weight_tools.storage import journal, output, writer;"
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
    mine = {"a.txt": b"a", "b.txt": b"b"}
    for name, data in mine.items():
        (work / "old" / name).write_bytes(data)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, killer.__file__, "tiny", "old", "kills"]
    subprocess.run(command, env=environment, check=True)
    assert contents(source) == before
    kills = list((work / "kills").iterdir())
    assert len(kills) > 15
    for folder in kills:
        models = [contents(config.parent) for config in folder.rglob("config.json")]
        assert models
        assert all(model | mine in (old | mine, new | mine) for model in models)
        quantize(source, "-o", folder / "out", "--overwrite")
        assert list(folder.iterdir()) == [folder / "out"]
        assert contents(folder / "out") == new | mine
