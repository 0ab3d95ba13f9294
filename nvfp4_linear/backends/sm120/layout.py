"""The layouts of `sm120`: 16 x 64 atoms, whose words are operands of the block-scaled MMA.

Atoms have the size that mma/layout.py gives, and their rows are paired as there. With
lane = 4 g + t, one of weights is:

    word 4 lane + 2 half + r       row 2g + r, the eight columns from 32 half + 8t on
        nibble     7  6  5  4  3  2  1  0
        column     7  5  3  1  6  4  2  0          so neighbours lie 16 bits apart, for a16.py

    word 128 + row                 the row's four scale bytes, as stored

One of 16 tokens is two B operands, each of which the MMA wants in neighbouring registers. Its
nibbles are in the weights' order, so no sum changes:

    word 4 lane + 2 r + half       token 8r + g, the eight columns from 32 half + 8t on
    word 128 + 2g + r              that token's four scale bytes
"""

import dataclasses
from typing import Any

from nvfp4_linear.backends.cuda.layout import Layout
from nvfp4_linear.backends.mma.layout import CODE_WORDS, STRIP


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
TOKEN_ATOMS = dataclasses.replace(
    ATOMS,
    code_axes=("down r g across half t byte", "down across g t r half byte"),
    scale_axes=("down r g across byte", "down across g r byte"),
)


def code_word(lane: Any) -> Any:
    """The first of the lane's four."""
    return 4 * lane


def scale_word(lane: Any, r: Any) -> Any:
    """The scales of the row that `lane` holds as its `r`th."""
    return CODE_WORDS + lane // 4 * 2 + r


def token_word(lane: Any, r: Any, half: Any) -> Any:
    return 4 * lane + 2 * r + half
