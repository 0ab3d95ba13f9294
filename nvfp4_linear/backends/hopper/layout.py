"""The Hopper weight layout: 64 x 64 atoms, in the order that a warpgroup's threads want them.

A matrix is int32 [N/64, K/64, 576], padded with zeros. An atom is 512 words of codes, then 64 of
scales, and is cut into four slices of 16 columns, one for each WGMMA. With thread = 4 q + t:

    word 4 thread + slice          the thread's 8 codes of that slice, as four pairs
        pair 0   row 2q       columns 2t, 2t + 1          pair 2   row 2q       columns 2t + 8, + 9
        pair 1   row 2q + 1   columns 2t, 2t + 1          pair 3   row 2q + 1   columns 2t + 8, + 9

    word 512 + 2q + slice / 2      the scales of two slices, shared by four threads
        | row 2q + 1, odd slice | row 2q + 1, even | row 2q, odd | row 2q, even |     byte 3 ... 0

WGMMA gives a thread rows r and r + 8. Here they stand for neighbours, so their results are too.

The bits of a code word are placed so that each pair is one or two instructions from being two
bfloat16s. Each half of the word holds a code of every pair, whose bits are s, e, f, m, high to low.

    bit    15  14  13  12  11  10   9   8   7   6   5   4   3   2   1   0
           s0  e2  f2  m2  e1  f1  m1  e0  f0  m0  s2* m3  s3  s1* e3  f3      * of the other half

A scale byte is the exponent and top three mantissa bits of scale x 2^7 as a float16. Unlike E4M3
that has no subnormals, so a shift makes a bfloat16 of it too.
"""

import torch
from torch import Tensor

from nvfp4_linear.backends.cuda.layout import Layout
from nvfp4_linear.format import decode_e4m3, encode_e4m3

ATOM = 64  # rows, and columns

# Where each pair's first code keeps m, f, e and s. The second code lies 16 bits further round.
_FIRST_CODE_BITS = ((6, 7, 8, 15), (9, 10, 11, 18), (12, 13, 14, 21), (4, 0, 1, 3))


def _encode_scales(scale_bytes: Tensor) -> Tensor:
    return ((decode_e4m3(scale_bytes) * 2**7).half().view(torch.int16) >> 7).to(torch.uint8)


def _decode_scales(held: Tensor) -> Tensor:
    return encode_e4m3((held.to(torch.int16) << 7).view(torch.float16).float() * 2**-7)


ATOMS = Layout(
    height=ATOM,
    code_axes=("down q row across slice half t", "down across q t slice half row"),
    scale_axes=("down q row across word odd", "down across q word row odd"),
    axis_sizes={"q": 32, "row": 2, "slice": 4, "half": 2, "t": 4, "word": 2, "odd": 2},
    code_bits=tuple(
        (bit + half) % 32 for bits in _FIRST_CODE_BITS for half in (0, 16) for bit in bits
    ),
    encode_scales=_encode_scales,
    decode_scales=_decode_scales,
)
CODE_WORDS, ATOM_WORDS, ATOM_BYTES = ATOMS.code_words, ATOMS.words, ATOMS.words * 4
