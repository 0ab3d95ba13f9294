"""`activations="fp8"` on Hopper: X and W become FP8 in scratch memory, and FP8 WGMMA multiplies.

Decoding W in the main loop, as the 16-bit kernel does, would take twice the instructions in half
the time, and again for every tile of tokens.
"""

import functools

import torch
from torch import Tensor

from nvfp4_linear.backends.cuda.cost import Chip, CostModel
from nvfp4_linear.backends.cuda.family import Family, Kernel, Quantizer, empty
from nvfp4_linear.backends.cuda.schedule import Problem, ceildiv
from nvfp4_linear.backends.hopper.fp8.tiling import ATOM_NANOSECONDS, TILING
from nvfp4_linear.backends.hopper.layout import ATOM, ATOMS
from nvfp4_linear.fp8 import FP8_BLOCK

# With fewer tiles of tokens than this, W is used faster than the idle warps can supply it.
_LEAST_TILES_TO_SUPPLY = 4
_BYTES_PER_NANOSECOND = 2700


def rows_converted_first(tokens: int, down: int, chip: Chip) -> int:
    """Of W's `down` rows of blocks, those that are ready before the multiply begins."""
    token_tiles = ceildiv(min(tokens, TILING.band_tokens), TILING.block_m)
    if token_tiles < _LEAST_TILES_TO_SUPPLY:
        return down
    return min(down, ceildiv(chip.sms, token_tiles))


def convert_operands(converter: Kernel, x: Tensor, w: Tensor) -> tuple[Tensor, ...]:
    tokens, (down, across) = len(x), (ceildiv(size * ATOM, FP8_BLOCK) for size in w.shape[:2])
    padded = ceildiv(tokens, TILING.block_m) * TILING.block_m  # TMA is slow to make up missing rows
    operands = (
        empty((padded, across * FP8_BLOCK), torch.uint8),
        empty((across, padded), torch.float32),
        w,
        empty((down, across, FP8_BLOCK, FP8_BLOCK), torch.uint8),
        empty((down, across), torch.float32),
        empty((1 + down,), torch.int32),
    )
    converter(x, *operands, rows_converted_first(tokens, down, _chip(x.get_device())))
    return operands


def conversion_nanoseconds(problem: Problem) -> float:
    """By the bytes read and written. It errs high, since the multiply hides a little of it."""
    column_bytes = problem.tokens * (2 + 1) + problem.rows * (9 / 16 + 1)
    return 2500 + column_bytes * problem.columns / _BYTES_PER_NANOSECOND


_chip = functools.cache(Chip.of)

FP8 = Family(
    "hopper.fp8.kernel",
    "fp8",
    ATOMS,
    CostModel({TILING: ATOM_NANOSECONDS}, weight_bytes=1, token_bytes=1),
    Quantizer("hopper.fp8.converter", convert_operands),
    takes_experts=False,
    more_trials=(Problem(2048, 2440, 136),),  # the last rows are converted inside the multiply
)
