"""Folders and hub names. The hub's real client talks to a small server on this machine."""

import hashlib
import json
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
from huggingface_hub import constants, hf_api, hf_hub_download, snapshot_download

from tests.nvfp4_linear.checkpoint.samples import OTHER_TOOLS
from tests.weight_tools.support import (
    CONFIG,
    INDEX,
    contents,
    llama_tensors,
    read_tensors,
    write_model,
    write_pickled,
)

COMMIT = "c" * 40


class Handler(BaseHTTPRequestHandler):
    """Like some mirrors, it lists only the commit that serves its files, and not `main`."""

    def do_GET(self):
        hub, path = self.server, unquote(self.path.partition("?")[0])
        hub.requests += 1
        files = {file.name: file.read_bytes() for file in hub.folder.iterdir()}
        tags = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        name, (refused, status, refusal) = path.rpartition("/")[2], hub.refusal
        if refused is not None and refused in path:
            return self.answer(status, refusal)
        if path.endswith(f"/tree/{COMMIT}"):
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": tags[name]}
                for name, data in files.items()
            ]
            return self.answer(200, {}, json.dumps(tree).encode())
        if name not in files:
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        headers = {"ETag": f'"{tags[name]}"', "X-Repo-Commit": COMMIT}
        if span := self.headers["Range"]:
            start, end = map(int, span.removeprefix("bytes=").split("-"))
            return self.answer(206, headers, files[name][start : end + 1])
        if self.command == "GET":
            hub.downloaded.add(name)
        return self.answer(200, headers, files[name])

    do_HEAD = do_GET

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for header in (headers | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def hub(tmp_path_factory, monkeypatch):
    """Serves its `folder` under any name. A `refusal` is a part of a path, a status and headers."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.refusal = tmp_path_factory.mktemp("hub"), (None, 0, {})
        server.downloaded, server.requests = set(), 0
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path_factory.mktemp("cache")))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(hf_api.api, "endpoint", address)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_only_one_copy_of_the_weights_is_downloaded(quantize, hub, work):
    write_model(hub.folder, llama_tensors(), shards=2)
    for file in ("vocab.txt", "pytorch_model.bin", "model.onnx", "consolidated.safetensors"):
        (hub.folder / file).write_text(file)
    quantize("org/tiny")
    shards = "part-0.safetensors", "part-1.safetensors"
    assert hub.downloaded == {"config.json", INDEX, *shards, "vocab.txt"}
    assert set(contents(work / "tiny-nvfp4")) == {"config.json", "model.safetensors", "vocab.txt"}


def test_a_quantized_model_is_refused_before_its_weights_are_downloaded(refusal, hub):
    write_model(hub.folder, llama_tensors(), CONFIG | {"quantization_config": {"bits": 4}})
    assert "already quantized" in refusal("org/tiny")
    assert hub.downloaded == {"config.json"}


@pytest.mark.parametrize("shards", [1, 2])
def test_bin_files_are_downloaded_if_there_is_nothing_else(quantize, hub, source, work, shards):
    write_pickled(hub.folder, llama_tensors(), shards)
    assert "Would quantize 14" in quantize("org/tiny", "--dry-run")
    quantize("org/tiny")
    quantize(source, "-o", "local")
    assert contents(work / "tiny-nvfp4") == contents(work / "local")


@pytest.mark.parametrize("layout", ["single", "sharded", "mistral"])
@pytest.mark.parametrize(
    ("sample", "command"),
    [
        ("original", "quantize -o out --dry-run"),
        ("modelopt_w4a4_kv", "inspect"),
        ("modelopt_w4a4_kv", "convert -o out --format bf16 --dry-run"),
        ("ct_w4a16", "convert -o out --format nvfp4_tl --dry-run"),
    ],
)
def test_headers_give_the_report_that_the_files_do(run, hub, sample, command, layout):
    config = json.loads((OTHER_TOOLS / sample / "config.json").read_text())
    write_model(hub.folder, read_tensors(OTHER_TOOLS / sample), config, 1 + (layout == "sharded"))
    if layout == "mistral":  # only the weights' name tells which config describes them
        (hub.folder / "model.safetensors").rename(hub.folder / "consolidated.safetensors")
        (hub.folder / "config.json").rename(hub.folder / "params.json")
        (hub.folder / "config.json").write_text('{"quantization_config": {"bits": 4}}')
    remote, local = (
        json.loads(run(*command.split(), model, "--json").stdout) | {"path": None}
        for model in ("org/tiny", hub.folder)
    )
    assert remote == local
    assert not [name for name in hub.downloaded if name.endswith(".safetensors")]


def test_a_dry_run_says_what_headers_cannot_show(run, hub):
    shutil.copytree(OTHER_TOOLS / "ct_w4a16", hub.folder, dirs_exist_ok=True)
    said = run("convert", "org/tiny", "-o", "out", "--format", "modelopt", "--dry-run").stdout
    assert "Headers do not show unequal global scales" in said


@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        (lambda path: os.truncate(path, 5000), "part-0.safetensors in org/tiny is truncated"),
        (lambda path: path.write_text("<html>" * 9), "is not a safetensors file"),
        (lambda path: path.unlink(), "org/tiny lacks part-0.safetensors"),
        (lambda path: shutil.copy(path, path.with_stem("part-1")), "does not put it there"),
    ],
)
def test_damage_shows_in_headers_too(refusal, hub, damage, expected):
    damage(write_model(hub.folder, llama_tensors(), shards=2) / "part-0.safetensors")
    assert expected in refusal("org/tiny", "--dry-run")


@pytest.mark.parametrize("options", [[], ["--dry-run"]])
@pytest.mark.parametrize(
    ("refused", "status", "code", "expected"),
    [
        ("", 404, "RepoNotFound", "nor a model on the hub"),
        ("/resolve/", 403, "GatedRepo", "Accept its terms"),
        ("", 403, "", "Check your token"),
        ("/tree/", 403, "", "Check your token"),
        ("model.safetensors", 403, "", "Check your token"),
        ("vocab.txt", 451, "", "could not be downloaded"),
    ],
)
def test_the_hubs_reason_reaches_the_user(refusal, hub, refused, status, code, expected, options):
    (write_model(hub.folder, llama_tensors()) / "vocab.txt").write_text("a")
    hub.refusal = refused, status, {"X-Error-Code": code, "X-Error-Message": "Its own words."}
    message = refusal("org/tiny", *options)
    assert "org/tiny" in message
    assert f"The hub answered {status}: Its own words." in message
    assert expected in message


@pytest.mark.parametrize("is_offline", [True, False])
@pytest.mark.parametrize("write", [write_model, write_pickled])
def test_what_transformers_cached_opens_without_the_hub(
    run, quantize, hub, source, work, monkeypatch, write, is_offline
):
    """The cache knows of more files than it holds, safetensors among them."""
    needed = [path.name for path in write(hub.folder, llama_tensors(), shards=2).iterdir()]
    for name in "README.md", "vocab.txt", "model.safetensors":
        (hub.folder / name).write_text(name)
    hf_hub_download("org/tiny", "config.json")
    snapshot_download("org/tiny", revision=COMMIT, allow_patterns=needed)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
    hub.refusal = "", 403, {}
    assert "Would quantize 14" in quantize("org/tiny", "--dry-run")
    assert "Going on with the cached files" in run("quantize", "org/tiny").stderr
    quantize(source, "-o", "local")
    assert contents(work / "tiny-nvfp4") == contents(work / "local")


def test_offline_a_model_that_is_not_all_cached_is_refused(quantize, refusal, hub, monkeypatch):
    write_model(hub.folder, llama_tensors(), shards=2)
    quantize("org/tiny", "--dry-run")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "unset HF_HUB_OFFLINE" in refusal("org/tiny")
    assert "unset HF_HUB_OFFLINE" in refusal("org/never-seen")


def test_a_snapshot_of_links_gives_the_same_bytes(quantize, work):
    blobs = write_model(work / "blobs", llama_tensors(), shards=2)
    shutil.copytree(blobs, work / "snapshot", copy_function=os.symlink)
    quantize("blobs")
    quantize("snapshot")
    assert contents(work / "snapshot-nvfp4") == contents(work / "blobs-nvfp4")


def test_a_folder_wins_over_a_hub_name(quantize, hub, work):
    write_model(work / "org/tiny", llama_tensors())
    quantize("org/tiny")
    assert not hub.requests


@pytest.mark.parametrize("model", ["", "./absent", "/absent", "a/b/c", "a b", "a " * 200])
def test_a_missing_folder_is_not_looked_for_on_the_hub(refusal, hub, model):
    assert f"no folder {model!r}" in refusal(model)
    assert not hub.requests


def test_a_file_is_refused(refusal, source):
    assert "is a file; expected a folder" in refusal(source / "model.safetensors")


def test_a_gguf_file_is_refused_as_one(refusal, work):
    (work / "q4.gguf").write_bytes(b"GGUF")
    assert "q4.gguf is a GGUF file. GGUF is already quantized" in refusal("q4.gguf")
