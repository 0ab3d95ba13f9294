import errno
import os
import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from filelock import FileLock

from tests.weight_tools.support import contents, llama_tensors, write_model
from weight_tools.storage import output, writer
from weight_tools.storage.writer import Writer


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


@pytest.mark.parametrize("place", ["tiny", "tiny/out", "link/out", "absent/../tiny/out"])
def test_an_output_inside_the_source_is_refused(refusal, source, work, place):
    (work / "link").symlink_to(source)
    assert "inside the source" in refusal(source, "-o", place)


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
def test_a_disk_that_fails_at_once_leaves_nothing(refusal, source, monkeypatch, number):
    monkeypatch.setattr(Writer, "write", Mock(side_effect=OSError(number, os.strerror(number))))
    assert os.strerror(number) in refusal(source)


def test_an_output_is_replaced_on_request(quantize, source, work):
    quantize(source, "-o", "fresh", "--method", "rtn")
    quantize(source, "--format", "modelopt")
    quantize(source, "--method", "rtn", "--overwrite")
    assert contents(work / "tiny-nvfp4") == contents(work / "fresh")
    assert sorted(path.name for path in work.iterdir()) == ["fresh", "tiny", "tiny-nvfp4"]


def test_only_a_model_that_the_source_does_not_need_is_replaced(quantize, refusal, source, work):
    (work / "notes/mine").mkdir(parents=True)
    assert "is not a model" in refusal(source, "-o", "notes", "--overwrite")
    inner = write_model(source / "inner", llama_tensors())
    assert "would destroy the source" in refusal(inner, "-o", source, "--overwrite")
    shutil.copytree(inner, work / "links", copy_function=os.symlink)
    assert "would destroy the source" in refusal("links", "-o", inner, "--overwrite")


def test_a_failed_replacement_keeps_the_old_output(quantize, refusal, source):
    quantize(source)
    write_model(source, llama_tensors() | {"model.norm.weight": torch.tensor([torch.nan])})
    assert "holds nan" in refusal(source, "--overwrite")


def test_an_output_that_a_kill_left_set_aside_is_put_back(quantize, run, source, work):
    quantize(source)
    before = contents(work)
    (work / ".tiny-nvfp4.incomplete/model").mkdir(parents=True)
    (work / "tiny-nvfp4").rename(work / ".tiny-nvfp4.incomplete/replaced")
    assert "already exists" in run("quantize", source).stderr
    assert contents(work) == before


def test_two_runs_do_not_share_an_output(refusal, source, work):
    with FileLock(work / ".tiny-nvfp4.incomplete/lock"):
        assert "Another run is writing" in refusal(source)


def test_a_read_only_disk_is_refused(refusal, source, monkeypatch):
    monkeypatch.setattr(Path, "mkdir", Mock(side_effect=OSError(errno.EROFS, "Read-only")))
    assert "tiny-nvfp4 was not written: [Errno 30] Read-only. Mend" in refusal(source)


MINE = ".git/HEAD", "evals/results.csv", "calibration.jsonl", "docs/mine.md", "notes.bin"


def write_files(folder, names, text):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_replacing_removes_only_the_old_config_and_weights(quantize, source, work, monkeypatch):
    write_files(source, ["docs/theirs.md"], "theirs")
    quantize(source, "-o", "fresh")
    with monkeypatch.context() as patch:
        patch.setattr(writer, "SHARD_BYTES", 5000)
        quantize(source, "-o", "out", "--format", "modelopt")
    write_files(work / "out", MINE, "mine")
    (work / "out/empty").mkdir()
    (work / "out/link").symlink_to(work / "fresh/docs")
    assert "Warning" not in quantize(source, "-o", "out", "--overwrite")
    mine = dict.fromkeys(MINE, b"mine") | dict.fromkeys([".git", "evals", "empty", "link"])
    assert contents(work / "out") == contents(work / "fresh") | mine
    assert (work / "out/link").is_symlink()


def test_replacing_keeps_the_folders_mode_and_trusts_no_index(quantize, source, work):
    quantize(source, "-o", "out")
    write_files(work / "out", ["notes.txt"], "mine")
    (work / "out/model.safetensors.index.json").write_text('{"weight_map": {"a": "notes.txt"}}')
    (work / "out").chmod(0o700)
    quantize(source, "-o", "out", "--overwrite")
    assert (work / "out/notes.txt").read_text() == "mine"
    assert (work / "out").stat().st_mode & 0o777 == 0o700


def test_a_file_that_would_change_the_new_model_is_set_aside_and_named(quantize, source, work):
    write_files(source, ["README.md"], "theirs")
    quantize(source, "-o", "out")
    expected = contents(work / "out")
    names = "README.md", "chat_template.jinja", "lora.safetensors"
    for attic in ".replaced-1", ".replaced-2":
        write_files(work / "out", names, attic)
        assert f"{attic}/README.md" in quantize(source, "-o", "out", "--overwrite")
        expected |= {attic: None} | {f"{attic}/{name}": attic.encode() for name in names}
        assert contents(work / "out") == expected


def test_a_failure_to_carry_files_over_loses_none(quantize, run, source, work, monkeypatch):
    quantize(source, "-o", "out")
    write_files(work / "out", MINE, "mine")
    before = contents(work)
    with monkeypatch.context() as patch:
        patch.setattr(output, "carry_over", Mock(side_effect=OSError(errno.EIO, "I/O error")))
        assert "holds the old files" in run("quantize", source, "-o", "out", "--overwrite").stderr
    quantize(source, "-o", "out", "--overwrite")
    assert contents(work) == before
