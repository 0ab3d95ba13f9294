import json

import pytest
import torch
from safetensors import safe_open

from nvfp4_linear.checkpoint.headers import Spec
from tests.nvfp4_linear.support import same_bits
from tests.weight_tools.support import INDEX, read_tensors
from weight_tools.storage import writer
from weight_tools.storage.header import read_header
from weight_tools.storage.writer import Writer

TENSORS = {
    "a.flags": torch.tensor([True, False, True]),
    "b.scalar": torch.tensor(1.5),
    "c.words": torch.tensor([[1, 2**32 - 1]], dtype=torch.uint32),
    "d.strided": torch.arange(15, dtype=torch.bfloat16).view(3, 5).T,
    "e.empty": torch.zeros(0, 4),
    "f.名前": torch.arange(3),
}
SPECS = {name: Spec(tensor.dtype, tuple(tensor.shape)) for name, tensor in TENSORS.items()}


def test_safetensors_reads_what_was_written_in_any_order_and_in_pieces(tmp_path):
    output = Writer(tmp_path, SPECS)
    for name, tensor in reversed(TENSORS.items()):
        for piece in tensor.split(2) if tensor.ndim else [tensor]:
            output.write(name, piece)
    output.finish()
    written, path = read_tensors(tmp_path), tmp_path / "model.safetensors"
    assert written.keys() == TENSORS.keys()
    assert all(same_bits(written[name], TENSORS[name]) for name in TENSORS)
    assert safe_open(path, "pt").metadata() == {"format": "pt"}
    assert all(at.offset % spec.dtype.itemsize == 0 for spec, at in read_header(path).values())


def test_a_tensor_that_was_left_out_or_does_not_fit_is_caught(tmp_path):
    output = Writer(tmp_path, SPECS)
    for wrong in (torch.ones(2), torch.tensor(1, dtype=torch.int32)):
        with pytest.raises(AssertionError, match=r"b\.scalar does not fit"):
            output.write("b.scalar", wrong)
    with pytest.raises(AssertionError, match=r"a\.flags was planned"):
        output.finish()


def test_a_large_model_is_sharded_between_layers_and_indexed(quantize, source, work, monkeypatch):
    quantize(source, "-o", "whole")
    monkeypatch.setattr(writer, "SHARD_BYTES", 5000)
    quantize(source, "-o", "sharded")
    whole, sharded = read_tensors(work / "whole"), read_tensors(work / "sharded")
    assert sharded.keys() == whole.keys()
    assert all(same_bits(sharded[name], whole[name]) for name in whole)

    index = json.loads((work / "sharded" / INDEX).read_text())
    shards = list(work.glob("sharded/model-*-of-*.safetensors"))
    assert len(shards) > 2
    assert index == {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in whole.values())},
        "weight_map": {name: shard.name for shard in shards for name in read_header(shard)},
    }
    places = {(name.rpartition(".")[0], file) for name, file in index["weight_map"].items()}
    assert len(places) == len(dict(places))
