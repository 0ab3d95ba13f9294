"""From MXFP4's values to NVFP4, without rounding.

The two have the same codes. MXFP4's scales are powers of two, and E4M3 holds the 18 of those from
2^-9 to 2^8. So under the right global scale nothing is lost, unless the scales span more than that.
"""

import torch
from torch import Tensor

from nvfp4_linear.format import BLOCK, encode_e2m1, encode_e4m3, pack_codes
from nvfp4_linear.weight import NVFP4Weight

_LEAST_SCALE, _GREATEST_SCALE = 2.0**-9, 2.0**8


def exact_global_scale(largest: Tensor) -> Tensor:
    """For matrices whose largest magnitude is `largest`."""
    return torch.where(largest > 0, _block_scale(largest) / _GREATEST_SCALE, 1.0)


def recode(matrix: Tensor, global_scale: Tensor) -> NVFP4Weight:
    """`matrix` is float32. Blocks that are too small for the least scale are rounded."""
    blocks = matrix.unflatten(1, (-1, BLOCK)) / global_scale
    largest = blocks.abs().amax(dim=2)
    scales = torch.where(largest > 0, _block_scale(largest), 0).clamp(min=_LEAST_SCALE)
    codes = pack_codes(encode_e2m1(blocks / scales.unsqueeze(2)).flatten(1))
    return NVFP4Weight.from_stored(codes, encode_e4m3(scales), global_scale)


def _block_scale(largest: Tensor) -> Tensor:
    """The power of two that makes `largest` a 4 or a 6. Every smaller code then stays a code."""
    return (largest.view(torch.int32) & 0x7F800000).view(torch.float32) / 4
