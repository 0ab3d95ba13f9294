"""What a folder's tensors mean, in an original or a quantized model, and whether they are sound."""
