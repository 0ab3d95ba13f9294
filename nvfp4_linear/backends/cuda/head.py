"""Load, check and call the kernels of an output head's shortlist."""

import functools

import torch
from torch import Tensor

from nvfp4_linear.backends.chips import architecture
from nvfp4_linear.backends.cuda.family import kernel_spec
from nvfp4_linear.backends.cuda.launch import aligned, empty
from nvfp4_linear.backends.kernel_cache import KernelSpec, load_kernels
from nvfp4_linear.backends.selfcheck import judge, launching
from nvfp4_linear.shortlist import SHORTLIST


def shortlist_specs(arch: str, dtype: torch.dtype) -> list[KernelSpec]:
    return [kernel_spec("cuda.shortlist", arch, dtype, name) for name in ("cutoff", "rescore")]


class Shortlist:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._cutoff, self._rescore = load_kernels(shortlist_specs(architecture(device), dtype))

    def __call__(self, logits: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        """On the current GPU. The logits and the weight are aligned."""
        cutoffs = empty((len(x),), torch.int32)
        self._cutoff(logits, cutoffs)
        bias = x.new_empty(0) if bias is None else aligned(bias.to(x.dtype))
        self._rescore(logits, cutoffs, aligned(x), weight, bias)


@functools.cache
def checked_shortlist(device_index: int, dtype: torch.dtype) -> Shortlist:
    """Raises `KernelError` unless its kernels are right on this GPU."""
    device, generator = torch.device("cuda", device_index), torch.Generator().manual_seed(0)
    rough, x, weight, bias = (
        torch.randn(shape, generator=generator, dtype=dtype, device="cpu")
        for shape in ((3, 9000), (3, 264), (9000, 264), (9000,))
    )
    with torch.cuda.device(device), launching("for the shortlist"):
        shortlist, logits = Shortlist(device, dtype), rough.to(device)
        shortlist(logits, x.to(device), weight.to(device), bias.to(device))
    is_best = rough > rough.topk(SHORTLIST).values[:, -1:]
    exact, logits = x.float() @ weight.float().T + bias, logits.cpu()
    judge("for the shortlist", logits, exact.where(is_best | (logits != rough), rough))
    return shortlist
