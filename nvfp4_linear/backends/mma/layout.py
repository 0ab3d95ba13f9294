"""The weight layout of `mma` and `sm120`: 16 x 64 atoms, each one operand of a block-scaled MMA.

A matrix is int32 [N/16, K/64, 144]. An atom is 128 words of codes, then 16 of scales. With
lane = 4 g + t:

    word 4 lane + 2 half + r       row 2g + r, the eight columns from 32 half + 8t on
        nibble     7  6  5  4  3  2  1  0
        column     7  5  3  1  6  4  2  0          so neighbours lie 16 bits apart

    word 128 + row                 the row's four scale bytes, as stored

An MMA gives a lane rows g and g + 8. Here they stand for neighbours, so their results are too.
Moving columns within a block of 16 changes no sum, as long as the activations move alike.
"""

from typing import Any

from nvfp4_linear.backends.cuda.layout import Layout

STRIP = 16  # an atom's rows
ATOM = 64  # its columns


def nibble_of(column: int) -> int:
    """Where one of eight columns lies in their word."""
    return column // 2 + 4 * (column % 2)


ATOMS = Layout(
    height=STRIP,
    code_axes=("down g r across half t byte", "down across g t half r byte"),
    scale_axes=("down row across byte", "down across row byte"),
    axis_sizes={"g": 8, "r": 2, "half": 2, "t": 4, "byte": 4, "row": STRIP},
    code_bits=tuple(4 * nibble_of(column) + bit for column in range(8) for bit in range(4)),
)
ATOM_WORDS, ATOM_BYTES = ATOMS.words, ATOMS.words * 4


def code_word(lane: Any, half: Any = 0, r: Any = 0) -> Any:
    return 4 * lane + 2 * half + r


def scale_word(lane: Any, r: Any) -> Any:
    """The scales of the row that `lane` holds as its `r`th."""
    return ATOMS.code_words + lane // 4 * 2 + r
