"""Run the mi300 backend on the CPU. Only the compiler and the HIP runtime are replaced."""

import ctypes
import functools
import re
import subprocess
import tempfile
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from nvfp4_linear.backends import kernel_cache
from nvfp4_linear.backends.mi300 import compiler, hip

HERE = Path(__file__).parent
COMPUTE_UNITS = 8

_GXX = ("g++", "-std=c++20", "-shared", "-fPIC", "-w", "-fno-strict-aliasing", "-ffp-contract=off")
_CHECK_ACCESSES = (
    "-fsanitize=kernel-address",
    "--param=asan-instrumentation-with-call-threshold=0",
    *("--param=asan-stack=0", "--param=asan-globals=0", "-fno-sanitize-address-use-after-scope"),
)
_OUTPUTS = ("Y", "Values", "Scales")


class Simulator:
    def __init__(self, folder: Path) -> None:
        self._folder, self._path = folder, folder / "simulator.so"
        source = HERE / "simulator.cpp"
        subprocess.run([*_GXX, "-O2", source, "-o", self._path], check=True)
        self._library = hip.declare(ctypes.CDLL(str(self._path)))
        self._library.announce.argtypes = ctypes.c_void_p, ctypes.c_long
        self.only_last = ctypes.c_bool.in_dll(self._library, "runs_only_the_last_workgroup")
        self.launched: list[str] = []

    def install(self, patch: pytest.MonkeyPatch) -> None:
        self.launched, self.only_last.value = [], False
        patch.setenv(kernel_cache.CACHE_VARIABLE, str(self._folder / "cache"))
        patch.setattr(compiler, "find_clang", lambda arch: "g++")
        patch.setattr(compiler, "compile_source", self._compile)
        patch.setattr(hip, "runtime", lambda: self._library)
        patch.setattr(hip, "stream_on", lambda device: nullcontext(0))
        patch.setattr(hip, "compute_units", lambda device: COMPUTE_UNITS)
        patch.setattr(hip.Kernel, "launch", functools.partialmethod(_launch, self))

    def _compile(self, _clang: str, source: str, _arch: str) -> bytes:
        with tempfile.TemporaryDirectory() as scratch:
            path, output = Path(scratch) / "kernel.hip", Path(scratch) / "kernel.so"
            path.write_text(source)
            names = f'-DSOURCE="{path}"', "-DKERNEL=" + re.search(r"nvfp4_\w+_kernel", source)[0]
            files = "-xc++", HERE / "builtins.h", "-xnone", self._path, "-o", output
            subprocess.run([*_GXX, "-O1", *_CHECK_ACCESSES, *names, *files], check=True)
            return output.read_bytes()

    def announce(self, kernel: str, arguments: hip.Arguments) -> None:
        """Outputs start as NaN, so that an earlier result in the same memory cannot pass.

        Those of experts are left as they are, since the host has zeroed them.
        """
        self.launched.append(kernel)
        tensors = {name: each for name, each in arguments.items() if torch.is_tensor(each)}
        for name, tensor in tensors.items():
            assert tensor.is_contiguous()
            self._library.announce(tensor.data_ptr(), tensor.nbytes)
            if name in _OUTPUTS and not self.only_last.value and "Ids" not in tensors:
                tensor.view(torch.uint8).fill_(0xFF)


def _launch(kernel, simulator, workgroups, stream, arguments, launch=hip.Kernel.launch):
    simulator.announce(kernel.name, arguments)
    launch(kernel, workgroups, stream, arguments)
