"""Linear layers whose weights are 4-bit NVFP4."""

from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.linear import NVFP4Linear
from nvfp4_linear.model import quantize_model

__all__ = ["NVFP4Error", "NVFP4Linear", "quantize_model"]
