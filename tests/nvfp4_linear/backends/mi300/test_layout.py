"""The atoms hold what layout.py draws, and give it back."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nvfp4_linear.backends.mi300 import MI300Backend, layout
from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.format import unpack_codes
from tests.nvfp4_linear.backends.mi300.cases import random_weight
from tests.nvfp4_linear.support import same_bits

BACKEND = MI300Backend()


@given(rows=st.integers(0, 150), columns=st.integers(0, 400), scale_per_row=st.booleans())
def test_restore_undoes_prepare(monkeypatch, rows, columns, scale_per_row):
    monkeypatch.setattr(layout, "_CHUNK_WEIGHTS", 1 << 13)
    weight = random_weight(rows, columns, scale_per_row and rows > 1)
    restored = BACKEND.restore(BACKEND.prepare(weight), rows, columns).to_stored()
    assert all(same_bits(restored[name], tensor) for name, tensor in weight.to_stored().items())


def test_an_atom_is_as_drawn():
    weight = random_weight(32, 256)
    atom = layout.pack(weight)[1, 1].view(torch.uint8).tolist()
    codes, scales = unpack_codes(weight.codes)[16:, 128:], weight.scales[16:, 8:]
    for lane in range(64):
        q, row = divmod(lane, 16)
        starts = [16 * block + word for block in (q, q + 4) for word in (0, 8)]
        expected = [
            codes[row, at + j] | codes[row, at + j + 4] << 4 for at in starts for j in range(4)
        ]
        assert atom[16 * lane :][:16] == expected
        assert atom[1024 + 2 * lane :][:2] == [scales[row, q], scales[row, q + 4]]


def test_a_weight_takes_four_and_a_half_bits_and_a_row_one_byte():
    prepared = BACKEND.prepare(random_weight(256, 512))
    assert sum(tensor.nbytes for tensor in prepared) == 256 * 512 * 4.5 / 8 + 256 + 4


@pytest.mark.parametrize(
    "name, damage",
    [
        ("weight", lambda atoms: atoms[:, :1]),
        ("weight", lambda atoms: atoms.transpose(0, 1).contiguous().transpose(0, 1)),
        ("weight_scale", lambda exponents: exponents.half()),
        ("weight_scale", lambda exponents: exponents[:0]),
        ("weight_scale_2", lambda scale: scale.repeat(2)),
        ("weight_scale_2", lambda scale: scale.to("meta")),
    ],
)
def test_tensors_of_another_form_never_reach_a_kernel(name, damage):
    prepared = BACKEND.prepare(random_weight(32, 256))
    damaged = prepared._replace(**{name: damage(getattr(prepared, name))})
    with pytest.raises(NVFP4Error, match="holds a 32 x 256 matrix as int32"):
        BACKEND.linear(torch.zeros(1, 256), damaged, None, 32, False)
