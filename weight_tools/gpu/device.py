"""The device that a command computes on, and its failures."""

from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from nvfp4_linear.errors import NVFP4Error


def best_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def free_bytes(device: str) -> int:
    if device == "cpu":
        return psutil.virtual_memory().available
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


@contextmanager
def explaining_gpu_failures(task: str) -> Iterator[None]:
    try:
        yield
    except (torch.OutOfMemoryError, torch.AcceleratorError) as failure:
        cause = str(failure).partition("\n")[0].partition(". ")[0]
        raise NVFP4Error(
            f"The GPU failed: {cause}. Free its memory, or set CUDA_VISIBLE_DEVICES='' to "
            f"{task} on the CPU."
        ) from None
