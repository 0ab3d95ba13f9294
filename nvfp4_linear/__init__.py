"""Linear layers and mixtures of experts whose weights are 4-bit NVFP4."""

from nvfp4_linear.errors import CompileError, KernelError, NVFP4Error
from nvfp4_linear.experts import NVFP4Experts
from nvfp4_linear.linear import NVFP4Linear
from nvfp4_linear.model import load, quantize_model, save, skipped_layers
from nvfp4_linear.moe import Activation

__all__ = [
    "Activation",
    "CompileError",
    "KernelError",
    "NVFP4Error",
    "NVFP4Experts",
    "NVFP4Linear",
    "load",
    "quantize_model",
    "save",
    "skipped_layers",
]
