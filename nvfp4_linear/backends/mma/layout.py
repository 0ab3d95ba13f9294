"""The weight layouts of `mma`: 16 x 64 atoms, in the order that a warp's lanes want them.

A matrix is int32 [N/16, K/64, 144]. An atom is 128 words of codes, then 16 of scales. Lane 4g + t
has the whole of block t in two rows, so it needs only two scales:

    word 4 lane + 2 half + r              row 2g + r, the eight columns from 16t + 8 half on
    16-bit half `lane` of the scales      | row 2g + 1 | row 2g |        E5M3, or E4M3 for FP8

A word's bits lie as hopper/layout.py draws them. For 16 bits, pair p is columns 2p and 2p + 1.

An MMA gives a lane rows g and g + 8. Here they stand for neighbours, so their results are too.
It also takes them for other columns, which changes no sum, since a lane reads the same ones of X.
"""

import dataclasses

from nvfp4_linear.backends.cuda.layout import FP8_BITS, PAIR_BITS, Layout

STRIP = 16  # an atom's rows
ATOM = 64  # its columns

A16_LAYOUT = Layout(
    height=STRIP,
    code_axes=("down g r across t half byte", "down across g t half r byte"),
    scale_axes=("down g r across t", "down across g t r"),
    axis_sizes={"g": 8, "r": 2, "t": 4, "half": 2, "byte": 4},
    code_bits=PAIR_BITS,
    scales_as_e5m3=True,
)
FP8_LAYOUT = dataclasses.replace(
    A16_LAYOUT, code_bits=FP8_BITS, scales_as_e5m3=False, normalizes_rows=True
)
CODE_WORDS, ATOM_WORDS, ATOM_BYTES = A16_LAYOUT.code_words, A16_LAYOUT.words, A16_LAYOUT.words * 4
