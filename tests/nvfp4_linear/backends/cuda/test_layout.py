"""Every layout gives back what it was given."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nvfp4_linear.backends.cuda import layout
from tests.nvfp4_linear.backends.cuda.cases import FAMILIES, random_weight

LAYOUTS = {family.layout: name for name, (family, _) in reversed(FAMILIES.items())}
pytestmark = pytest.mark.parametrize("atoms", LAYOUTS, ids=LAYOUTS.get)


@given(
    rows=st.integers(0, 200) | st.sampled_from([16, 128, 208]),
    columns=st.integers(0, 300),
    scale_bytes=st.sampled_from([(0, 127), (0, 9), (0, 1), (100, 127)]),
    gated=st.booleans(),
)
def test_restore_undoes_prepare(atoms, rows, columns, scale_bytes, gated):
    weight = random_weight(rows, columns, "cpu", scale_bytes)
    restored = atoms.restore(atoms.prepare(weight, gated), rows, columns)
    assert torch.equal(restored.codes, weight.codes)
    assert torch.equal(restored.scales, weight.scales)
    assert torch.equal(restored.dequantize(), weight.dequantize())


def test_packing_in_chunks_changes_nothing(atoms, monkeypatch):
    weight = random_weight(300, 128, "cpu")
    whole = atoms.pack(weight)
    monkeypatch.setattr(layout, "_CHUNK_WEIGHTS", 1)
    assert torch.equal(atoms.pack(weight), whole)
    assert torch.equal(atoms.unpack(whole, 300)[0], weight.codes)
