"""The `weight_tools` command line. Each folder imports only from those below it.

commands/      a file a command: its options and its output
rewrite/       making a new checkpoint, from a float model or from an NVFP4 one
calibration/   running a model on text, block by block: GPTQ, sensitivity and KL
gpu/           this machine's GPU: diagnosing, compiling for it and timing it
model/         what a folder's tensors mean, and whether they are sound
storage/       reading, writing and resuming a folder
"""

from importlib import metadata


def package_version(name: str) -> str | None:
    """None if it is not installed. The package is not imported."""
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None
