"""Rewriting a quantized checkpoint in another format."""
