"""Making a new checkpoint, from a float model or from an NVFP4 one."""
