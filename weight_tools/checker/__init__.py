"""Looking at a quantized checkpoint without changing it: `inspect` and `verify`."""
