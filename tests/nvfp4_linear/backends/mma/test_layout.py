"""The packed layouts, checked against their drawing, and the layout of X in shared memory."""

import pytest
import torch

from nvfp4_linear.backends import BACKENDS
from nvfp4_linear.backends.mma.layout import A16_LAYOUT, FP8_LAYOUT
from nvfp4_linear.backends.mma.tiling import A16_TILINGS, FP8_TILINGS
from nvfp4_linear.format import decode_e4m3
from tests.nvfp4_linear.backends.cuda.cases import random_weight


@pytest.mark.parametrize("layout", [A16_LAYOUT, FP8_LAYOUT], ids=["a16", "fp8"])
def test_an_atom_is_as_drawn(layout):
    weight = random_weight(32, 128, "cpu")
    atom, stored = layout.pack(weight)[1, 1], weight.codes.view(torch.int32)[16:, 8:].tolist()
    for index, word in enumerate(atom[:128].tolist()):
        g, t, half, r = index // 16, index // 4 % 4, index // 2 % 2, index % 2
        for bit, place in enumerate(layout.code_bits):
            assert word >> place & 1 == stored[2 * g + r][2 * t + half] >> bit & 1
    by_lane = atom[128:].view(torch.uint8).view(8, 4, 2)
    held = by_lane.transpose(1, 2).flatten(0, 1)
    scales = (
        (held.short() << 7).view(torch.float16) / 2**7
        if layout is A16_LAYOUT
        else decode_e4m3(held)
    )
    assert torch.equal(scales.float(), decode_e4m3(weight.scales[16:, 4:]))


@pytest.mark.parametrize("name", ["mma", "sm120"])
@pytest.mark.parametrize("activations", ["a16", "fp8"])
def test_restore_undoes_prepare_for(name, activations):
    backend, weight = BACKENDS[name], random_weight(72, 200, "cpu")
    restored = backend.restore(backend.prepare_for(weight, activations), 72, 200)
    assert torch.equal(restored.codes, weight.codes)
    assert torch.equal(restored.scales, weight.scales)


def test_eight_lanes_read_tokens_from_different_banks():
    from nvfp4_linear.backends.mma.decode import TO_16_BITS, TO_FP8
    from nvfp4_linear.backends.mma.loads import CHUNK, LINE, x_offset
    from nvfp4_linear.backends.sm120.a16 import DECODER

    a16, fp8 = next(iter(A16_TILINGS)), next(iter(FP8_TILINGS))
    for tiling, decoder in (a16, TO_16_BITS), (a16, DECODER), (fp8, TO_FP8):
        for step in range(tiling.atom_steps):
            read = (x_offset(tiling, 0, n // 4, decoder.chunk(step, n % 4)) for n in range(8))
            assert sorted(byte % LINE for byte in read) == list(range(0, LINE, CHUNK))
