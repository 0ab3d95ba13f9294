"""Every layout gives back what it was given."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nvfp4_linear.backends.cuda import layout
from tests.nvfp4_linear.backends.cuda.cases import HOPPER, MMA, random_weight

pytestmark = pytest.mark.parametrize("backend", [HOPPER, MMA], ids=lambda backend: backend.name)


@given(rows=st.integers(0, 200), columns=st.integers(0, 300))
def test_restore_undoes_prepare(backend, rows, columns):
    weight = random_weight(rows, columns, "cpu")
    restored = backend.restore(backend.prepare(weight), rows, columns)
    assert torch.equal(restored.codes, weight.codes)
    assert torch.equal(restored.scales, weight.scales)
    assert torch.equal(restored.dequantize(), weight.dequantize())


def test_packing_in_chunks_changes_nothing(backend, monkeypatch):
    weight = random_weight(300, 128, "cpu")
    whole = backend.layout.pack(weight)
    monkeypatch.setattr(layout, "_CHUNK_WEIGHTS", 1)
    assert torch.equal(backend.layout.pack(weight), whole)
    assert torch.equal(backend.layout.unpack(whole, 300)[0], weight.codes)
