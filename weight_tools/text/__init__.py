"""Text for a model to read: from a file, or written by the model itself."""
