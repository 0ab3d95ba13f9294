"""Name a device's architecture as its compiler does."""

import re

import torch


def architecture(device: torch.device) -> str:
    """Such as "sm_89", "sm_90a" or "gfx942". Any device but a GPU goes by its type."""
    if device.type != "cuda":
        return device.type
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip is not None:
        return properties.gcnArchName.partition(":")[0]
    own_instructions = "a" if properties.major >= 9 else ""
    return f"sm_{properties.major}{properties.minor}{own_instructions}"


def capability(arch: str) -> tuple[int, int]:
    """An NVIDIA architecture's compute capability, and (0, 0) for any other."""
    match = re.fullmatch(r"sm_(\d+)(\d)a?", arch)
    return (int(match[1]), int(match[2])) if match else (0, 0)
