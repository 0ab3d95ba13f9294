"""The packed layout, checked against its drawing."""

import torch

from nvfp4_linear.backends.hopper import layout
from nvfp4_linear.format import unpack_codes
from tests.nvfp4_linear.backends.cuda.cases import random_weight
from tests.nvfp4_linear.support import scale_value


def test_a_16_bit_atom_is_as_drawn():
    drawing = next(line for line in layout.__doc__.splitlines() if " s0 " in line).split()[:16]
    weight = random_weight(128, 128, "cpu")
    codes = unpack_codes(weight.codes)[64:, :64].tolist()
    atom = layout.A16_LAYOUT.pack(weight)[1, 0]
    scales = weight.scales[64:, :4].tolist()
    words, scale_bytes = atom[:512].tolist(), atom[512:].view(torch.uint8).tolist()

    for index, word in enumerate(words):
        (q, t), piece = divmod(index // 4, 4), index % 4
        for bit in range(32):
            label = drawing[15 - bit % 16]
            pair, half = int(label[1]), bit // 16 ^ label.endswith("*")
            code = codes[2 * q + pair % 2][16 * piece + 8 * (pair // 2) + 2 * t + half]
            assert word >> bit & 1 == code >> "mfes".index(label[0]) & 1

    for index, byte in enumerate(scale_bytes):
        q, word, row, odd = index // 8, index // 4 % 2, index // 2 % 2, index % 2
        as_float16 = torch.tensor(byte << 7, dtype=torch.int16).view(torch.float16)
        assert float(as_float16) == scale_value(scales[2 * q + row][2 * word + odd]) * 2**7


def test_an_fp8_atom_is_as_drawn():
    drawing = next(line for line in layout.__doc__.splitlines() if "sign of column" in line)
    signs = [int(column) for column in drawing.split()[3:11]][::-1]
    weight = random_weight(128, 128, "cpu")
    codes, atom = unpack_codes(weight.codes)[64:, :64], layout.FP8_LAYOUT.pack(weight)[1, 0]

    for index, word in enumerate(atom[:512].tolist()):
        (q, t), (s, r) = divmod(index // 4, 4), divmod(index % 4, 2)
        eight = codes[2 * q + r, 16 * t + 8 * s :][:8].tolist()
        for nibble in range(8):
            assert word >> 4 * nibble & 15 == eight[nibble] & 7 | eight[signs[nibble]] & 8

    for index, byte in enumerate(atom[512:].view(torch.uint8).tolist()):
        (q, t), r = divmod(index // 2, 4), index % 2
        assert byte == weight.scales[64 + 2 * q + r, t]
