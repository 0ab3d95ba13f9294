"""The layout of quantized activations. Weights are held as mma/layout.py draws.

An atom of 16 tokens x 64 columns is two B operands of the block-scaled MMA, which wants each in
neighbouring registers. With lane = 4 g + t, and a word's nibbles in the weights' order:

    word 4 lane + 2 r + half       token 8r + g, the eight columns from 32 half + 8t on
    word 128 + 2g + r              that token's four scale bytes
"""

import dataclasses
from typing import Any

from nvfp4_linear.backends.mma.layout import ATOMS

TOKEN_ATOMS = dataclasses.replace(
    ATOMS,
    code_axes=("down r g across half t byte", "down across g t r half byte"),
    scale_axes=("down r g across byte", "down across g r byte"),
)


def token_word(lane: Any, r: Any, half: Any) -> Any:
    return 4 * lane + 2 * r + half
