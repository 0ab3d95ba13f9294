"""The scales lie where cuBLAS's manual says, and a matrix comes back whole."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nvfp4_linear.backends.sm100 import layout
from nvfp4_linear.errors import NVFP4Error
from tests.nvfp4_linear.backends.cuda.cases import random_weight
from tests.nvfp4_linear.backends.sm100.cases import published_offsets
from tests.nvfp4_linear.support import same_bits


@given(rows=st.integers(1, 400), columns=st.integers(1, 300))
def test_scales_are_swizzled_by_the_published_formula(rows, columns):
    weight = random_weight(rows, columns, "cpu", scale_bytes=(1, 127))
    swizzled = layout.prepare(weight).weight_scale
    expected = torch.zeros(swizzled.numel(), dtype=torch.uint8)
    expected[published_offsets(*weight.scales.shape)] = weight.scales
    assert swizzled.flatten().equal(expected)


def test_the_quantizer_writes_scales_by_the_same_formula():
    words = published_offsets(256, 4)[:, 0] // 4
    assert layout.scale_word(torch.arange(256)).equal(words % layout.TILE_ROWS)


@given(rows=st.integers(0, 300).filter(lambda rows: rows != 1), columns=st.integers(0, 200))
def test_restore_undoes_prepare(rows, columns):
    weight = random_weight(rows, columns, "cpu")
    restored = layout.restore(layout.prepare(weight), rows, columns).to_stored()
    assert all(same_bits(restored[name], tensor) for name, tensor in weight.to_stored().items())


def test_whole_tiles_of_codes_are_not_copied():
    weight = random_weight(256, 64, "cpu")
    assert layout.prepare(weight).weight.data_ptr() == weight.codes.data_ptr()


def test_a_matrix_of_another_size_is_refused():
    with pytest.raises(NVFP4Error, match=r"holds a 130 x 64 matrix as uint8 \[256, 32\]"):
        layout.restore(layout.prepare(random_weight(128, 64, "cpu")), 130, 64)
