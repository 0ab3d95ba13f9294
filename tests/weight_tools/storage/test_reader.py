import json
import os

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nvfp4_linear import NVFP4Error
from nvfp4_linear.checkpoint.files import MAX_JSON_BYTES, MAX_JSON_DEPTH
from tests.nvfp4_linear.checkpoint.samples import damaged
from tests.nvfp4_linear.support import same_bits
from tests.weight_tools.support import CONFIG, INDEX, llama_tensors, write_model
from weight_tools.rewrite.from_floats import quantize_checkpoint
from weight_tools.storage import reader
from weight_tools.storage.reader import Reader

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 269060552\n"
EMBEDDINGS = "model.embed_tokens.weight"  # the first tensor, so it lies in part-0


@pytest.fixture
def sharded(work):
    return write_model(work / "tiny", llama_tensors(), shards=2)


def edit_index(folder, changes):
    weight_map = json.loads((folder / INDEX).read_text())["weight_map"] | changes
    weight_map = {name: file for name, file in weight_map.items() if file is not None}
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))


def test_it_reads_what_safetensors_wrote_whole_or_in_pieces(sharded, monkeypatch):
    monkeypatch.setattr(reader, "PIECE_BYTES", 1000)
    model = Reader(sharded)
    for name, tensor in llama_tensors().items():
        assert same_bits(model.read(name), tensor)
        assert same_bits(torch.cat(list(model.read_pieces(name))), tensor.flatten())


def test_a_file_that_shrinks_while_it_is_read_is_refused(source):
    model = Reader(source)
    (source / "model.safetensors").write_bytes(b"")
    with pytest.raises(NVFP4Error, match="changed while it was read"):
        model.read(EMBEDDINGS)


@pytest.mark.parametrize("file", ["part-1.safetensors", INDEX, "tokenizer.json"])
def test_a_git_lfs_pointer(refusal, sharded, file):
    (sharded / file).write_text(LFS_POINTER)
    assert f"{file} is a Git LFS pointer" in refusal(sharded)


@pytest.mark.parametrize("keep", [0, 5, 100, -1])
def test_a_truncated_shard(refusal, sharded, keep):
    shard = sharded / "part-1.safetensors"
    shard.write_bytes(shard.read_bytes()[:keep])
    assert "part-1.safetensors is truncated" in refusal(sharded)


def test_a_missing_shard(refusal, sharded):
    (sharded / "part-1.safetensors").unlink()
    assert "part-1.safetensors is missing" in refusal(sharded)


def test_shards_without_their_index(refusal, sharded):
    (sharded / INDEX).unlink()
    assert f"Fetch {INDEX} too" in refusal(sharded)


def test_shards_beside_a_single_file(refusal, sharded):
    write_model(sharded, llama_tensors())
    assert "holds both model.safetensors and an index" in refusal(sharded)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"ghost": "part-0.safetensors"}, "part-0.safetensors lacks ghost"),
        ({EMBEDDINGS: None}, f"part-0.safetensors holds {EMBEDDINGS}"),
        ({EMBEDDINGS: "part-1.safetensors"}, f"part-0.safetensors holds {EMBEDDINGS}"),
        ({EMBEDDINGS: "../tiny/part-0.safetensors"}, "a file in the same folder"),
        ({EMBEDDINGS: "/part-0.safetensors"}, "a file in the same folder"),
        ({EMBEDDINGS: 7}, "a file in the same folder"),
        ({"\x1b[2J": 7}, r"puts \x1b[2J in 7"),
    ],
)
def test_an_index_that_is_wrong(refusal, sharded, changes, expected):
    edit_index(sharded, changes)
    assert expected in refusal(sharded)


@pytest.mark.parametrize("file", ["config.json", INDEX])
@pytest.mark.parametrize(
    "text", [b"", b'{"a": ', b"[]", b"\xff{}", pytest.param(b"[" * 100_000, id="deep")]
)
def test_broken_json(refusal, sharded, file, text):
    (sharded / file).write_bytes(text)
    assert f"tiny/{file} " in refusal(sharded)


def test_a_folder_without_a_config(refusal, source):
    (source / "config.json").unlink()
    assert "has no config.json" in refusal(source)


@pytest.mark.parametrize(
    ("file", "expected"),
    [("pytorch_model-1.bin", "index.json too"), ("q4.gguf", "GGUF"), ("notes.txt", "has neither")],
)
def test_a_folder_without_safetensors(refusal, source, file, expected):
    (source / "model.safetensors").rename(source / file)
    assert expected in refusal(source)


@given(position=st.integers(0, 1500), byte=st.integers(0, 255))
def test_a_damaged_header_is_read_in_full_or_refused(tmp_path_factory, position, byte):
    folder = write_model(tmp_path_factory.mktemp("damaged"), llama_tensors())
    data = bytearray((folder / "model.safetensors").read_bytes())
    data[position] = byte
    (folder / "model.safetensors").write_bytes(data)
    try:
        model = Reader(folder)
    except NVFP4Error as error:
        assert "model.safetensors" in str(error)
    else:
        total = sum(tensor.nbytes for tensor in llama_tensors().values())
        assert sum(model.read(name).nbytes for name in model.specs) == total


def test_a_header_means_what_safetensors_takes_it_to_mean(source):
    entries = {"b": ["U8", [1], [2, 3]], "none": ["F32", [0], [2, 2]], "a": ["U8", [2], [0, 2]]}
    header = json.dumps(entries).encode()
    content = len(header).to_bytes(8, "little") + header + bytes([7, 8, 9])
    (source / "model.safetensors").write_bytes(content)
    assert [Reader(source).read(name).tolist() for name in entries] == [[9], [], [7, 8]]


def test_an_empty_tensor_may_not_have_a_vast_side(refusal, source):
    entry = {"dtype": "F32", "shape": [0, 2**63], "data_offsets": [0, 0]}
    header = json.dumps({"layers.0.fc1.weight": entry}).encode()
    (source / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    assert "layers.0.fc1.weight in " in refusal(source)


def test_json_may_nest_to_the_limit_and_no_further(quantize, refusal, source):
    def nest(depth):
        (source / "config.json").write_text('{"a":' * depth + "0" + "}" * depth)

    nest(MAX_JSON_DEPTH + 1)
    assert "config.json nests deeper than the limit of 64" in refusal(source)
    nest(MAX_JSON_DEPTH)
    quantize(source)


@pytest.mark.parametrize("file", ["config.json", INDEX, "part-0.safetensors"])
def test_oversized_json_is_refused_unread(run, sharded, file):
    (sharded / file).write_bytes((MAX_JSON_BYTES + 1).to_bytes(8, "little"))
    os.truncate(sharded / file, 2 * MAX_JSON_BYTES)  # a hole, which takes no room
    message = run("quantize", sharded).stderr
    assert f"{file} takes" in message
    assert "above the limit of 100.0 MB" in message


WEIGHT_MAP = {name: f"part-{at % 2}.safetensors" for at, name in enumerate(llama_tensors())}
FULL_CONFIG = CONFIG | {
    "dtype": "bfloat16",
    "tie_word_embeddings": False,
    "text_config": {"model_type": "llama", "hidden_size": 64},
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [16, 16]},
}


@settings(max_examples=200)
@given(
    st.tuples(st.just(INDEX), damaged([{"weight_map": WEIGHT_MAP}]))
    | st.tuples(st.just("config.json"), damaged([FULL_CONFIG]))
)
def test_any_index_or_config_is_used_or_refused_with_our_own_error(sharded, damage):
    file, content = damage
    write_model(sharded, llama_tensors(), shards=2)
    (sharded / file).write_text(json.dumps(content))
    try:
        assert quantize_checkpoint(str(sharded), dry_run=True).quantized_layers == 14
    except NVFP4Error as error:
        assert file in str(error)
