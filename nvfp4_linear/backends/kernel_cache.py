"""Compile TileLang kernels in parallel, and keep them on disk for every later process.

    <cache>/<hash of the library and of TileLang's version>/<kernel>.so, .sha256, .lock and .cu

An entry counts only if its checksum matches, so a damaged one is simply built again. The
.cu file is the generated source. An AMD kernel is a bare code object, .hsaco, in place of the .so.
"""

import hashlib
import logging
import os
import platform
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock

from nvfp4_linear.errors import CompileError, KernelError

logger = logging.getLogger("nvfp4_linear")

CACHE_VARIABLE = "NVFP4_TL_CACHE_DIR"
_LIBRARY = Path(__file__).parents[1]
_BYTES_PER_JOB = 1 << 30  # about twice what nvcc takes for one kernel
_DIAGNOSTIC = re.compile(r"\b(error|fatal) *: *\S")


@dataclass(frozen=True)
class KernelSpec:
    """A kernel that can be built. `compile` gives a `tilelang.JITKernel`, or its like."""

    name: str  # unique among the kernels of `sources`, and safe as a file name
    sources: Path  # the folder that defines it; the whole library counts as well
    compile: Callable[[], Any]  # what it gives has `export_library` and `get_kernel_source`
    suffix: str = ".so"


def load_kernels(specs: Sequence[KernelSpec]) -> list[Callable[..., None]]:
    """A launcher for each kernel, compiling those that the cache lacks."""
    libraries = build_kernels(specs)
    try:
        import_module("tilelang")  # it registers the loader for CUDA modules
        from tvm_ffi import load_module

        return [load_module(str(library)).main for library in libraries]
    except Exception as error:
        raise KernelError(
            "TileLang could not load its kernels. `weight_tools doctor` checks the installation. "
            f"The cause: {error}"
        ) from error


def build_kernels(
    specs: Sequence[KernelSpec], advance: Callable[[int], None] = lambda count: None
) -> list[Path]:
    """The library of each kernel. Needs no GPU. `advance` is told how many more are ready."""
    folders = {sources: _cache_folder(sources) for sources in {spec.sources for spec in specs}}
    libraries = {spec: folders[spec.sources] / (spec.name + spec.suffix) for spec in specs}
    missing = [spec for spec, library in libraries.items() if not _is_whole(library)]
    advance(len(libraries) - len(missing))
    if missing:
        logger.info("Compiling %d kernels into %s", len(missing), libraries[missing[0]].parent)
        with _quiet_tilelang(), ThreadPoolExecutor(compile_jobs()) as pool:
            for _ in pool.map(_build, missing, map(libraries.get, missing)):
                advance(1)
    return [libraries[spec] for spec in specs]


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nvfp4_tl"
    return Path(os.environ.get(CACHE_VARIABLE) or default)


def library_digest() -> bytes:
    """Every file counts, whatever its type, since a kernel may take a constant from any.

    A process that outlives an upgrade runs a mix of two releases, which must pass for neither.
    """
    return _AS_IMPORTED + _digest(_LIBRARY)


def compile_jobs() -> int:
    """How many compilers the free memory and the cores have room for."""
    return max(1, min(len(os.sched_getaffinity(0)), _free_memory() // _BYTES_PER_JOB))


def gist(output: str) -> str:
    """The line of a compiler's output that says what went wrong, or else the last."""
    lines = output.strip().splitlines() or [""]
    return next(filter(_DIAGNOSTIC.search, lines), lines[-1]).strip()


@contextmanager
def _quiet_tilelang() -> Iterator[None]:
    """It logs three lines a kernel, and to stdout, which may be the program's report."""
    chatty = logging.getLogger("tilelang.jit.kernel")
    level = chatty.level
    chatty.setLevel(logging.WARNING)
    try:
        yield
    finally:
        chatty.setLevel(level)


def _free_memory(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The machine's free memory, or what is left of the container's if that is less."""
    free = psutil.virtual_memory().available
    try:
        limit = int((cgroup / "memory.max").read_text())
        usage = dict(line.split() for line in (cgroup / "memory.stat").read_text().splitlines())
        return min(free, limit - int(usage["anon"]))
    except (OSError, ValueError, KeyError):  # no container, or "max"
        return free


def _cache_folder(sources: Path) -> Path:
    try:  # without importing TileLang, which breaks other libraries on ROCm
        versions = [metadata.version(name) for name in ("tilelang", "apache-tvm-ffi")]
    except metadata.PackageNotFoundError as error:
        raise CompileError(f"{error.name} is not installed. Run `pip install tilelang`.") from None
    own = b"" if sources.is_relative_to(_LIBRARY) else _digest(sources)
    key = repr([*versions, platform.machine(), library_digest(), own])
    return cache_root() / hashlib.sha256(key.encode()).hexdigest()[:16]


def _digest(folder: Path) -> bytes:
    digest = hashlib.sha256()
    for file in sorted(folder.rglob("*")):
        if file.is_file() and file.parent.name != "__pycache__":
            digest.update(bytes(file.relative_to(folder)))
            digest.update(hashlib.sha256(file.read_bytes()).digest())
    return digest.digest()


_AS_IMPORTED = _digest(_LIBRARY)


def _checksum(library: Path) -> bytes:
    contents = library.read_bytes() + library.with_suffix(".cu").read_bytes()
    return hashlib.sha256(contents).hexdigest().encode()


def _is_whole(library: Path) -> bool:
    try:
        return library.with_suffix(".sha256").read_bytes() == _checksum(library)
    except OSError:
        return False


def _build(spec: KernelSpec, library: Path) -> None:
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(library.with_suffix(".lock")):
            if _is_whole(library):  # another process built it while this one waited
                return
            with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
                built = Path(scratch) / library.name
                library.with_suffix(".cu").write_text(_compile(spec, built))
                built.replace(library)
            library.with_suffix(".sha256").write_bytes(_checksum(library))
    except OSError as error:
        raise CompileError(
            f"The kernel cache {library.parent} cannot be written: {error}. "
            f"Set {CACHE_VARIABLE} to a folder that can."
        ) from error


def _compile(spec: KernelSpec, library: Path) -> str:
    """Write `library`, and give its device source."""
    try:
        kernel = spec.compile()
        kernel.export_library(str(library))
        return kernel.get_kernel_source()
    except CompileError:
        raise
    except Exception as error:
        raise CompileError(
            f"TileLang could not compile the kernel {spec.name}. It needs g++ and nvcc: "
            f"`pip install 'tilelang[nvcc]'` brings nvcc. "
            f"The cause: {gist(str(error)) or type(error).__name__}"
        ) from error
