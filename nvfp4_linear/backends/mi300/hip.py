"""Load and launch code objects through the HIP runtime that PyTorch has loaded."""

import ctypes
import functools
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import POINTER, byref, c_char_p, c_int, c_uint, c_void_p
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nvfp4_linear.backends.selfcheck import PLEASE_REPORT
from nvfp4_linear.errors import KernelError

Arguments = dict[str, Any]  # by their TileLang names: ints, tensors, and None for a null pointer

_SIGNATURE = re.compile(r"__global__ void __launch_bounds__\((\d+)[^)]*\) (\w+)\(([^)]*)\) \{")
_PROTOTYPES = {
    "hipModuleLoad": (POINTER(c_void_p), c_char_p),
    "hipModuleGetFunction": (POINTER(c_void_p), c_void_p, c_char_p),
    # The function; the grid, the block and dynamic LDS; the stream, the arguments and extras.
    "hipModuleLaunchKernel": (c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p), c_void_p),
}


class Kernel:
    """An entry of the kernel cache, loaded on the current device."""

    def __init__(self, code_object: Path) -> None:
        self.name = code_object.stem
        # TileLang sorts a kernel's parameters, and drops those that it does not use.
        [(threads, symbol, listed)] = _SIGNATURE.findall(code_object.with_suffix(".cu").read_text())
        self._threads = int(threads)
        self._parameters = [_parameter(each) for each in listed.split(", ")]
        module, self._function = c_void_p(), c_void_p()
        self._call("hipModuleLoad", byref(module), os.fsencode(code_object))
        self._call("hipModuleGetFunction", byref(self._function), module, symbol.encode())

    def launch(self, workgroups: int, stream: int, arguments: Arguments) -> None:
        """The caller vouches for the tensors' shapes and strides."""
        values = [
            _pointer(arguments[name]) if is_pointer else c_int(arguments[name])
            for name, is_pointer in self._parameters
        ]
        addresses = (c_void_p * len(values))(*map(ctypes.addressof, values))
        shape = workgroups, 1, 1, self._threads, 1, 1
        self._call("hipModuleLaunchKernel", self._function, *shape, 0, stream, addresses, None)

    def _call(self, function: str, *arguments: object) -> None:
        library = runtime()
        if status := getattr(library, function)(*arguments):
            library.hipGetLastError()  # or PyTorch would report it again, as its own
            raise KernelError(
                f"{function} failed for the kernel {self.name}: "
                f"{library.hipGetErrorString(status).decode()}. {PLEASE_REPORT}"
            )


def _pointer(tensor: Tensor | None) -> c_void_p:
    return c_void_p(None if tensor is None else tensor.data_ptr())


def _parameter(declaration: str) -> tuple[str, bool]:
    """Its name, and whether it is a pointer rather than an int."""
    kind, _, name = declaration.rpartition(" ")
    if "*" not in kind and kind != "int":
        raise KernelError(
            f"TileLang gave a kernel the parameter `{declaration}`; expected a pointer or an int. "
            "Install the TileLang that vLLM pins."
        )
    return name, "*" in kind


@contextmanager
def stream_on(device: torch.device) -> Iterator[int]:
    """Make `device` the current one, and give its current stream."""
    with torch.cuda.device(device):
        yield torch.cuda.current_stream().cuda_stream


def compute_units(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


@functools.cache
def runtime() -> ctypes.CDLL:
    """A library's symbols include its dependencies', so this is never a second copy of HIP."""
    return declare(ctypes.CDLL(torch._C.__file__))


def declare(library: ctypes.CDLL) -> ctypes.CDLL:
    """Tell ctypes the types of the functions that we call."""
    try:
        for name, argument_types in _PROTOTYPES.items():
            getattr(library, name).argtypes = argument_types
        library.hipGetErrorString.restype = c_char_p
    except AttributeError as error:
        raise KernelError(
            f"PyTorch has not loaded the HIP runtime: {error}. Install its build for ROCm."
        ) from None
    return library
