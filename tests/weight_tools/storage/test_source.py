"""Folders and hub names. The hub is a local folder here."""

import os
import shutil
from unittest.mock import Mock

import pytest
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError
from huggingface_hub.utils import filter_repo_objects

from tests.weight_tools.support import (
    CONFIG,
    INDEX,
    contents,
    llama_tensors,
    write_model,
    write_pickled,
)
from weight_tools.storage import source as source_module


@pytest.fixture(autouse=True)
def download(monkeypatch):
    monkeypatch.setattr(source_module, "hf_hub_download", Mock(side_effect=ConnectionError))
    monkeypatch.setattr(source_module, "snapshot_download", mock := Mock())
    return mock


@pytest.fixture
def hub(download, tmp_path_factory):
    """A repository's folder, and the snapshot that downloads from it fill.

    Like some mirrors, it lists only the commit that serves its files, and not `main`.
    """
    repository, snapshot = tmp_path_factory.mktemp("hub"), tmp_path_factory.mktemp("commit")

    def copy(name, revision, **patterns):
        assert (name, revision) == ("org/tiny", snapshot.name)
        for file in filter_repo_objects([p.name for p in repository.iterdir()], **patterns):
            shutil.copy(repository / file, snapshot)
        return str(snapshot)

    download.side_effect = copy
    source_module.hf_hub_download.side_effect = lambda name, file: str(snapshot / file)
    return repository, snapshot


def test_only_one_copy_of_the_weights_is_downloaded(quantize, hub, work):
    repository, snapshot = hub
    write_model(repository, llama_tensors(), shards=2)
    for file in ("vocab.txt", "pytorch_model.bin", "model.onnx", "consolidated.safetensors"):
        (repository / file).write_text("x")
    quantize("org/tiny")
    shards = "part-0.safetensors", "part-1.safetensors"
    assert sorted(contents(snapshot)) == ["config.json", INDEX, *shards, "vocab.txt"]
    assert sorted(contents(work / "tiny-nvfp4")) == [
        "config.json",
        "model.safetensors",
        "vocab.txt",
    ]


def test_a_quantized_model_is_refused_before_its_weights_are_downloaded(refusal, hub):
    repository, snapshot = hub
    write_model(repository, llama_tensors(), CONFIG | {"quantization_config": {"bits": 4}})
    assert "already quantized" in refusal("org/tiny")
    assert list(contents(snapshot)) == ["config.json"]


@pytest.mark.parametrize("shards", [1, 2])
def test_bin_files_are_downloaded_if_there_is_nothing_else(quantize, hub, source, work, shards):
    write_pickled(hub[0], llama_tensors(), shards)
    quantize("org/tiny")
    quantize(source, "-o", "local")
    assert contents(work / "tiny-nvfp4") == contents(work / "local")


def test_a_dry_run_downloads_no_weights(quantize, hub, monkeypatch):
    repository, snapshot = hub
    write_model(repository, llama_tensors())
    tensors = {name: Mock(dtype="BF16", shape=t.shape) for name, t in llama_tensors().items()}
    headers = Mock(files_metadata={"model.safetensors": Mock(tensors=tensors)})
    monkeypatch.setattr(source_module, "get_safetensors_metadata", Mock(return_value=headers))
    assert "Would quantize 14" in quantize("org/tiny", "--dry-run")
    assert list(contents(snapshot)) == ["config.json"]


def test_a_snapshot_of_links_gives_the_same_bytes(quantize, work):
    blobs = write_model(work / "blobs", llama_tensors(), shards=2)
    shutil.copytree(blobs, work / "snapshot", copy_function=os.symlink)
    quantize("blobs")
    quantize("snapshot")
    assert contents(work / "snapshot-nvfp4") == contents(work / "blobs-nvfp4")


def test_a_folder_wins_over_a_hub_name(quantize, download, work):
    write_model(work / "org/tiny", llama_tensors())
    quantize("org/tiny")
    download.assert_not_called()


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (RepositoryNotFoundError("404", response=Mock()), "nor a model on the hub"),
        (GatedRepoError("403", response=Mock()), "Accept its terms"),
        (ConnectionError("no route\nand a long story"), "failed: no route. Check"),
    ],
)
def test_a_failed_download_is_explained(refusal, download, error, expected):
    download.side_effect = error
    message = refusal("org/tiny")
    assert "org/tiny" in message
    assert expected in message


@pytest.mark.parametrize("model", ["", "./absent", "/absent", "a/b/c", "a b", "a " * 200])
def test_a_missing_folder_is_not_looked_for_on_the_hub(refusal, download, model):
    assert f"no folder {model!r}" in refusal(model)
    download.assert_not_called()


def test_a_file_is_refused(refusal, source):
    assert "is a file; expected a folder" in refusal(source / "model.safetensors")


def test_a_gguf_file_is_refused_as_one(refusal, work):
    (work / "q4.gguf").write_bytes(b"GGUF")
    assert "q4.gguf is a GGUF file. GGUF is already quantized" in refusal("q4.gguf")
