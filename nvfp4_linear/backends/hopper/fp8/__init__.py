"""`activations="fp8"` on Hopper: one kernel turns X and W into FP8, and a second multiplies them.

W's copy is scratch memory of the call. Decoding in the main loop, as the 16-bit kernel does, would
take twice the instructions in half the time.
"""

import torch
from torch import Tensor

from nvfp4_linear.backends.cuda.cost import CostModel
from nvfp4_linear.backends.cuda.family import Converter, Family, Kernel, empty
from nvfp4_linear.backends.cuda.schedule import Problem, ceildiv
from nvfp4_linear.backends.hopper.fp8.tiling import TILINGS
from nvfp4_linear.backends.hopper.layout import BRICK, BRICKS
from nvfp4_linear.fp8 import FP8_BLOCK


def convert_operands(converter: Kernel, x: Tensor, w: Tensor) -> tuple[Tensor, ...]:
    tokens, (down, across) = len(x), (ceildiv(size * BRICK, FP8_BLOCK) for size in w.shape[:2])
    operands = (
        empty((tokens, across * FP8_BLOCK), torch.uint8),
        empty((across, ceildiv(tokens, 4) * 4), torch.float32),  # TMA's rows are of 16 bytes
        empty((down, across, FP8_BLOCK, FP8_BLOCK), torch.uint8),
        empty((down, across), torch.float32),
    )
    converter(x, w, *operands)
    return operands


def conversion_nanoseconds(problem: Problem) -> float:
    """A launch, and the bytes that it reads and writes at 2.6 TB/s."""
    return 2500 + (problem.tokens * 3 + problem.rows * 25 / 16) * problem.columns / 2600


FP8 = Family(
    "hopper.fp8.kernel",
    "fp8",
    BRICKS,
    CostModel(TILINGS, weight_bytes=1, token_bytes=1),
    Converter("hopper.fp8.converter", convert_operands),
    takes_experts=False,
)
