"""What a folder's tensors mean: an original's layers, a quantized checkpoint's, and an export's."""
