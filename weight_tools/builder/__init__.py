"""Compiling the kernels of a GPU that need not be present."""
