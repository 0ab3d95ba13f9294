"""The packed layout, checked against its drawing."""

import torch

from nvfp4_linear.backends.sm120 import layout
from nvfp4_linear.format import unpack_codes
from tests.nvfp4_linear.backends.cuda.cases import random_weight


def test_an_atom_is_as_drawn():
    drawing = next(line for line in layout.__doc__.splitlines() if line.split()[:1] == ["column"])
    columns = [int(label) for label in drawing.split()[8:0:-1]]
    weight = random_weight(32, 128, "cpu")
    codes, atom = unpack_codes(weight.codes)[16:, 64:].tolist(), layout.ATOMS.pack(weight)[1, 1]
    for index, word in enumerate(atom[:128].tolist()):
        g, t, half, r = index // 16, index // 4 % 4, index // 2 % 2, index % 2
        for nibble, column in enumerate(columns):
            assert word >> 4 * nibble & 15 == codes[2 * g + r][32 * half + 8 * t + column]
    assert torch.equal(atom[128:].view(torch.uint8).view(16, 4), weight.scales[16:, 4:])
