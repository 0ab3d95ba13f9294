"""Floats to NVFP4."""

from nvfp4_linear.quantize.matrix import (
    METHODS,
    absmax,
    global_scale_for,
    quantize,
    squared_error,
)

__all__ = ["METHODS", "absmax", "global_scale_for", "quantize", "squared_error"]
