"""Ways to choose each block's scale.

Each takes magnitudes [..., 16], already divided by the global scale, and gives E4M3 bytes [...].
"""

import torch
from torch import Tensor

from nvfp4_linear.format import E2M1_MAX, MAX_SCALE_BYTE, decode_e4m3, encode_e4m3, round_to_e2m1

# Bytes tried around the plain scale. Below it the largest weight clips; far enough above it that
# weight lands on 4, where the grid is finer. Nearest first, so that a tie keeps the plain scale.
SEARCH_OFFSETS = (0, 1, -1, 2, -2, 3, 4, 5, 6)


def plain_scales(magnitudes: Tensor, target: float = E2M1_MAX) -> Tensor:
    """The scale that puts the block's largest value nearest to `target`; never zero."""
    divisor = magnitudes.new_full((), target)  # given a number, a GPU would multiply by its inverse
    return encode_e4m3(magnitudes.amax(dim=-1) / divisor).clamp_(min=1)


def searched_scales(magnitudes: Tensor) -> Tensor:
    """The scale near the plain one that leaves the least squared error."""
    plain = plain_scales(magnitudes).to(torch.int16)
    best, least = plain, torch.full_like(plain, torch.inf, dtype=torch.float32)
    for offset in SEARCH_OFFSETS:
        candidate = (plain + offset).clamp_(1, MAX_SCALE_BYTE)
        error = _errors(magnitudes, candidate).square_().sum(dim=-1)
        best = torch.where(error < least, candidate, best)
        least = torch.minimum(error, least)
    return best.to(torch.uint8)


def four_or_six_scales(magnitudes: Tensor) -> Tensor:
    """The plain scale, unless putting the largest value on 4 leaves less squared error.

    Two candidates are few enough to try for every token.
    """
    plain, other = plain_scales(magnitudes), plain_scales(magnitudes, 4.0)
    return other.where(_ordered_error(magnitudes, other) < _ordered_error(magnitudes, plain), plain)


def _errors(magnitudes: Tensor, scale_bytes: Tensor) -> Tensor:
    step = decode_e4m3(scale_bytes).unsqueeze(-1)
    return round_to_e2m1(magnitudes / step).mul_(step).sub_(magnitudes)


def _ordered_error(magnitudes: Tensor, scale_bytes: Tensor) -> Tensor:
    """Summed as a kernel's fused multiply-adds do it, so that the two settle near ties alike."""
    total = torch.zeros_like(scale_bytes, dtype=torch.float32)
    for squares in _errors(magnitudes, scale_bytes).double().square_().unbind(dim=-1):
        total = (squares + total).float()
    return total
