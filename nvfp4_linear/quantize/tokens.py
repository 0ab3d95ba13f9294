"""Activations to NVFP4: what `activations="fp4"` and `"fp4-search"` compute, on every backend."""

import torch
from torch import Tensor

from nvfp4_linear.format import E4M3_MAX
from nvfp4_linear.quantize.matrix import global_scale_for, round_rows
from nvfp4_linear.weight import NVFP4Weight

# The plain scale of a token's largest block. The search needs half as much again to fit E4M3 too.
TOP_SCALE = {"rtn": E4M3_MAX, "four_or_six": 256.0}


def quantize_tokens(x: Tensor, search: bool = False) -> NVFP4Weight:
    """Round x [M, K] with a global scale for each token, so that none spoils another.

    A token with an infinity or a NaN gets codes of 0 and a global scale of NaN.
    """
    x, method = x.float(), "four_or_six" if search else "rtn"
    largest = x.abs().amax(dim=1)
    is_finite = largest.isfinite()
    scale = global_scale_for(largest, TOP_SCALE[method])
    scaled = torch.where(is_finite[:, None], x / scale[:, None], 0)
    codes, scales = round_rows(scaled, method)
    return NVFP4Weight(codes, scales, torch.where(is_finite, scale, torch.nan), x.shape[1])
