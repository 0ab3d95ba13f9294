"""Build the MI300 kernels: TileLang lowers them in another process, and clang compiles them.

Importing TileLang puts stand-ins for HIP's functions into a process's global symbols, and libraries
that load later, such as AITER's, call those by mistake. So a process that serves never imports it.
"""

import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from nvfp4_linear.backends.kernel_cache import KernelSpec, gist
from nvfp4_linear.backends.mi300.tiling import ARCH
from nvfp4_linear.errors import CompileError

CLANG_VARIABLE = "NVFP4_TL_CLANG"

_OLDEST_CLANG = {"gfx942": 17, "gfx950": 20}
_FLAGS = (
    *("-x", "hip", "-std=c++17", "-O3", "-w"),
    *("--cuda-device-only", "--no-gpu-bundle-output", "-nogpuinc", "-nogpulib"),
    "-mcode-object-version=5",  # which every ROCm that knows the chip can load
    "-fno-strict-aliasing",  # TileLang reinterprets through pointers
    "-ffp-contract=off",
    # In LLVM 17 that pass drops vector stores to arrays. Unrolling puts ours in registers anyway.
    *("-mllvm", "-disable-promote-alloca-to-vector"),
)
_lowering = threading.Lock()


@dataclass(frozen=True)
class CodeObject:
    """A compiled kernel, as the kernel cache takes it."""

    source: str
    image: bytes

    def export_library(self, path: str) -> None:
        Path(path).write_bytes(self.image)

    def get_kernel_source(self) -> str:
        return self.source


def kernel_spec(kernel: str, arch: str, dtype: torch.dtype) -> KernelSpec:
    """`kernel` is a tiling's name, or the quantizer's."""
    name = str(dtype).removeprefix("torch.")

    def compile() -> CodeObject:
        clang = find_clang(arch)
        source = hip_sources(name)[kernel]
        return CodeObject(source, compile_source(clang, source, arch))

    prefix = "mi300" if arch == ARCH else f"mi300_{arch}"
    return KernelSpec(f"{prefix}_{name}_{kernel}", Path(__file__).parent, compile, ".hsaco")


def hip_sources(dtype: str) -> dict[str, str]:
    """Each kernel's source, by its name. One process lowers them all, however many threads ask."""
    with _lowering:
        outcome = _lower(dtype)
    if isinstance(outcome, CompileError):
        raise outcome
    return outcome


@functools.cache
def _lower(dtype: str) -> dict[str, str] | CompileError:
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch) / "sources.json"
        command = [sys.executable, "-P", "-m", f"{__package__}.lower", dtype, str(output)]
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(sys.path),
            "TVM_FFI_DISABLE_TORCH_C_DLPACK": "1",  # on ROCm, importing would compile an extension
        }
        result = subprocess.run(command, env=environment, capture_output=True)
        if result.returncode == 0:
            return json.loads(output.read_text())
    return CompileError(
        "TileLang could not lower the mi300 kernels. They need tilelang 0.1.10 or later. "
        f"The cause: {_cause(result)}"
    )


def compile_source(clang: str, source: str, arch: str) -> bytes:
    with tempfile.TemporaryDirectory() as scratch:
        path, output = Path(scratch) / "kernel.hip", Path(scratch) / "kernel.hsaco"
        path.write_text(source)
        command = [clang, *_FLAGS, f"--offload-arch={arch}", str(path), "-o", str(output)]
        result = subprocess.run(command, capture_output=True)
        if result.returncode:
            raise CompileError(
                f"{clang} could not compile for {arch}. Set {CLANG_VARIABLE} to another clang++. "
                f"The cause: {_cause(result)}"
            )
        return output.read_bytes()


@functools.cache
def find_clang(arch: str = ARCH) -> str:
    """The first clang++ that can compile and link a kernel for the chip."""
    unfit = []
    for clang in dict.fromkeys(filter(None, map(shutil.which, _clang_names()))):
        try:
            compile_source(clang, "__attribute__((global)) void nothing() {}", arch)
            return clang
        except (CompileError, OSError):
            unfit.append(clang)
    named = os.environ.get(CLANG_VARIABLE)
    found = f"{', '.join(unfit)} cannot" if unfit else f"{named or 'clang++'} was not found"
    oldest, packaged = _OLDEST_CLANG[arch], max(_OLDEST_CLANG[arch], 19)
    raise CompileError(
        f"The mi300 kernels need clang {oldest} or later, with lld, to compile for {arch}, but "
        f"{found}. Install ROCm, or run `apt install clang-{packaged} lld-{packaged}` or `conda "
        f"install -c conda-forge clangxx lld`. {CLANG_VARIABLE} names a clang++ that is not on the "
        "PATH."
    )


def _clang_names() -> Iterator[str]:
    if named := os.environ.get(CLANG_VARIABLE):
        yield named
        return
    yield str(Path(os.environ.get("ROCM_PATH") or "/opt/rocm") / "llvm" / "bin" / "clang++")
    yield from ("amdclang++", "clang++")
    yield from (f"clang++-{version}" for version in range(30, 16, -1))


def _cause(result: subprocess.CompletedProcess[bytes]) -> str:
    return (
        gist(result.stderr.decode(errors="replace")) or f"it ended with status {result.returncode}"
    )
