"""Choose the kernels of an architecture as a layer would, build them, and copy their code out."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from nvfp4_linear.backends import BACKENDS, Backend
from nvfp4_linear.backends.chips import capability
from nvfp4_linear.backends.choice import objection
from nvfp4_linear.backends.kernel_cache import build_kernels, cache_root
from nvfp4_linear.errors import CompileError, NVFP4Error
from nvfp4_linear.precision import PRECISIONS, SETTINGS
from weight_tools.terminal import progress

_ELF = b"\x7fELF"
_MACHINE = slice(18, 20)  # of an ELF header
_CUDA = (190).to_bytes(2, "little")
_LENGTH_BYTES = 8


@dataclass(frozen=True)
class Report:
    requested_arch: str
    arch: str
    output: str
    cache: str
    backends: dict[str, str]  # by activation setting
    files: list[str]


def build_for(requested_arch: str, output: Path, dtypes: Sequence[str]) -> Report:
    arch = _full_architecture(requested_arch)
    backends = {setting: _first_choice(arch, setting) for setting in SETTINGS}
    specs = {
        spec.name: spec
        for setting, backend in backends.items()
        for dtype in dtypes
        for spec in backend.kernel_specs(arch, getattr(torch, dtype), setting)
    }
    if not specs:
        needs = (f"{b.name} needs {b.needs}" for b in BACKENDS.values() if not b.runs_on(arch))
        raise NVFP4Error(
            f"No backend has kernels for {arch}: {'; '.join(needs)}. "
            "Give an --arch such as sm_89, sm_90a, sm_120a or gfx942."
        )
    output.mkdir(parents=True, exist_ok=True)
    with progress("Compiling", len(specs)) as advance:
        libraries = build_kernels(list(specs.values()), advance)
    files = []
    for name, code in map(_device_code, libraries):
        (output / name).write_bytes(code)
        files.append(name)
    names = {precision: backends[precision].name for precision in PRECISIONS}
    return Report(requested_arch, arch, str(output), str(cache_root()), names, files)


def _full_architecture(arch: str) -> str:
    """The name that a GPU of `arch` goes by. Without its `a`, some instructions become traps."""
    match = re.fullmatch(r"(sm_\d+)[af]?", arch)
    return f"{match[1]}a" if match and capability(match[1]) >= (9, 0) else arch


def _first_choice(arch: str, activations: str) -> Backend:
    return next(each for each in BACKENDS.values() if not objection(each, arch, activations))


def _device_code(library: Path) -> tuple[str, bytes]:
    """A file's name and contents. TileLang embeds a cubin in a host library, after its length."""
    data = library.read_bytes()
    if library.suffix == ".hsaco":
        return library.name, data
    start = 0
    while (start := data.find(_ELF, start + 1)) >= _LENGTH_BYTES:
        length = int.from_bytes(data[start - _LENGTH_BYTES : start], "little")
        cubin = data[start : start + length]
        if len(cubin) == length and cubin[_MACHINE] == _CUDA:
            return f"{library.stem}.cubin", cubin
    raise CompileError(
        f"{library} holds no cubin where TileLang is known to put it. Install the TileLang that "
        "vLLM pins."
    )
