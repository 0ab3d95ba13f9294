"""Measuring how far a quantized model is from its original."""
