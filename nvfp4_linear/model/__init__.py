"""Whole models: quantize any module in place, save it and load it."""

from nvfp4_linear.model.loading import load
from nvfp4_linear.model.quantizing import quantize_model, skipped_layers
from nvfp4_linear.model.saving import save

__all__ = ["load", "quantize_model", "save", "skipped_layers"]
