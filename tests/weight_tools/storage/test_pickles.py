import json
import os
import zipfile

import pytest
import torch

from tests.weight_tools.support import contents, llama_tensors, read_tensors, write_pickled
from weight_tools.storage import pickles

FILE = "pytorch_model.bin"


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("shards", [1, 3])
def test_they_give_the_same_bytes_as_safetensors(
    quantize, source, work, monkeypatch, shards, is_zip
):
    monkeypatch.setattr(pickles, "REMAP_BYTES", 20_000)
    strided = {name: t.t().contiguous().t() for name, t in llama_tensors().items()}
    strided["model.norm.weight"] = torch.nn.Parameter(strided["model.norm.weight"].repeat(2)[64:])
    write_pickled(work / "old", strided, shards, _use_new_zipfile_serialization=is_zip)
    quantize(source)
    assert json.loads(quantize("old", "--json"))["files_not_copied"] == []
    assert contents(work / "old-nvfp4") == contents(work / "tiny-nvfp4")


def test_so_does_an_archive_that_was_compressed(quantize, source, work):
    (write_pickled(work / "old", llama_tensors()) / FILE).rename(work / "plain")
    with (
        zipfile.ZipFile(work / "plain") as plain,
        zipfile.ZipFile(work / "old" / FILE, "w", zipfile.ZIP_DEFLATED) as packed,
    ):
        for name in plain.namelist():
            packed.writestr(name, plain.read(name))
    quantize(source)
    quantize("old")
    assert contents(work / "old-nvfp4") == contents(work / "tiny-nvfp4")


@pytest.mark.parametrize("is_tied", [True, False])
def test_a_head_that_shares_the_embeddings_is_stored_once_if_tied(quantize, work, is_tied):
    tensors = llama_tensors()
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    folder = write_pickled(work / "old", tensors)
    (folder / "config.json").write_text(json.dumps({"tie_word_embeddings": is_tied}))
    quantize(folder)
    assert ("lm_head.weight" not in read_tensors(work / "old-nvfp4")) == is_tied


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("value", "expected"), [(MakesAFolder(), "would run code"), ({"step": 1}, "a dict as extra")]
)
def test_anything_but_tensors_is_refused_and_not_run(refusal, work, value, expected):
    assert expected in refusal(write_pickled(work / "old", llama_tensors() | {"extra": value}))


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("keep", [0, 100, -100])
def test_a_truncated_file(refusal, work, is_zip, keep):
    path = (
        write_pickled(work / "old", llama_tensors(), _use_new_zipfile_serialization=is_zip) / FILE
    )
    path.write_bytes(path.read_bytes()[:keep])
    message = refusal("old")
    assert f"{FILE} is " in message
    assert "Fetch it again" in message
