"""Quantizing a model folder: which tensors, and the pass that rewrites them."""
