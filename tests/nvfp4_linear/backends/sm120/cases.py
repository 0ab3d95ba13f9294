"""Activations that lie exactly between two codes."""

import torch
from torch import Tensor

from nvfp4_linear.format import E2M1_MAGNITUDES, MAX_SCALE_BYTE, decode_e4m3

STEPS = decode_e4m3(torch.arange(1, MAX_SCALE_BYTE + 1, dtype=torch.uint8))
TIES = torch.tensor(E2M1_MAGNITUDES).unfold(0, 2, 1).mean(dim=1)


def tied_tokens(dtype: torch.dtype, top_scale: float = 448) -> Tensor:
    """A block for each scale, with each tie in both signs. The next tokens are a last place off."""
    block = torch.cat([torch.tensor([6.0, -0.0]), TIES, -TIES])
    ties = (STEPS[STEPS.le(top_scale), None] * block).flatten().to(dtype)
    bits = ties.view(torch.int16)
    is_moved = (torch.arange(len(ties)) % len(block) > 1).short()
    return torch.stack([bits, bits + is_moved, bits - is_moved]).view(dtype)
