import torch
from hypothesis import given
from hypothesis import strategies as st

from nvfp4_linear.format import (
    decode_e2m1,
    decode_e4m3,
    encode_e2m1,
    encode_e4m3,
    pack_codes,
    pack_scale_words,
    padded_columns,
    unpack_codes,
    unpack_scale_words,
)
from tests.nvfp4_linear.support import CODE_VALUES, scale_value


def nearest_code(value: float) -> int:
    code = min(range(8), key=lambda code: (abs(CODE_VALUES[code] - min(abs(value), 6)), code % 2))
    return code + 8 if value < 0 and code else code


def test_every_code_decodes(device):
    packed = pack_codes(torch.arange(16, dtype=torch.uint8, device=device))
    assert decode_e2m1(packed).tolist() == CODE_VALUES


def test_every_scale_byte_decodes_and_encodes(device):
    scale_bytes = torch.arange(127, dtype=torch.uint8, device=device)
    values = decode_e4m3(scale_bytes)
    assert values.tolist() == [scale_value(byte) for byte in range(127)]
    assert torch.equal(encode_e4m3(values), scale_bytes)


def test_a_scale_that_is_too_large_saturates_instead_of_becoming_nan(device):
    assert encode_e4m3(torch.tensor([449, 480, 1e30], device=device)).tolist() == [0x7E] * 3


def test_ties_go_to_the_even_code_and_their_neighbours_do_not(device):
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0])
    values = torch.cat([ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2)])
    values = torch.cat([values, -values])
    assert encode_e2m1(values.to(device)).tolist() == list(map(nearest_code, values.tolist()))


@given(st.lists(st.floats(-8, 8, width=32) | st.floats(allow_nan=False, width=32), min_size=1))
def test_encoding_picks_the_nearest_code(values):
    assert encode_e2m1(torch.tensor(values)).tolist() == list(map(nearest_code, values))


def test_the_low_nibble_is_the_even_column():
    codes = torch.tensor([[1, 2, 3, 15]], dtype=torch.uint8)
    assert pack_codes(codes).tolist() == [[0x21, 0xF3]]
    assert torch.equal(unpack_codes(pack_codes(codes)), codes)


def test_the_low_byte_of_a_word_is_the_first_scale():
    scale_bytes = torch.arange(1, 9, dtype=torch.uint8).reshape(1, 8)
    words = pack_scale_words(scale_bytes)
    assert (words.dtype, words.tolist()) == (torch.uint32, [[0x04030201, 0x08070605]])
    assert torch.equal(unpack_scale_words(words), scale_bytes)


def test_rows_are_padded_to_whole_words():
    assert [padded_columns(k) for k in (0, 1, 64, 65, 2880)] == [0, 64, 64, 128, 2880]
