"""What is installed, as a bug report needs it, and whether TileLang is usable."""

import os
import platform
import re
import shutil
import subprocess
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from packaging.version import Version

from nvfp4_linear.backends.kernel_cache import cache_root
from nvfp4_linear.backends.mi300.compiler import find_clang
from nvfp4_linear.errors import CompileError
from weight_tools import package_version
from weight_tools.gpu import probes
from weight_tools.gpu.isolation import isolated
from weight_tools.gpu.problems import REINSTALL_TILELANG, UPGRADE_TILELANG, Problem
from weight_tools.terminal import shell_command

_PACKAGES = ("nvfp4-tl", "torch", "tilelang", "apache-tvm-ffi", "vllm", "transformers")
_VARIABLES = re.compile(
    r"NVFP4_TL_\w+|(TILELANG|TVM_FFI)_CACHE_DIR|(CUDA|ROCM)_(HOME|PATH)"
    r"|(CUDA|HIP|ROCR)_VISIBLE_DEVICES|VLLM_BATCH_INVARIANT"
)
_DRIVERS = {"NVIDIA": Path("/sys/module/nvidia"), "amdgpu": Path("/sys/module/amdgpu")}
_OLDEST_FOR_AMD, _OLDEST_FOR_NVIDIA = Version("0.1.10"), Version("0.1.12")
_IMPORT_SECONDS = 120
# Importing tvm-ffi may load, build or wait for an extension in one of these.
_CACHES = {
    "TVM_FFI_CACHE_DIR": "~/.cache/tvm-ffi",
    "TORCH_EXTENSIONS_DIR": "~/.cache/torch_extensions",
}


@dataclass(frozen=True)
class Machine:
    python: str
    platform: str
    driver: str | None
    packages: dict[str, str | None]
    compilers: dict[str, str | None]
    kernel_cache: str
    variables: dict[str, str]  # only those that bear on kernels: others may hold secrets

    @classmethod
    def describe(cls, cuda_home: str | None) -> Self:
        """`cuda_home` is TileLang's, if that is known."""
        packages = {name: package_version(name) for name in _PACKAGES}
        toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
        is_for_gpus = torch.version.hip or torch.version.cuda
        packages["torch"] = f"{torch.__version__}, for {toolkit if is_for_gpus else 'the CPU'}"
        nvcc = str(Path(cuda_home) / "bin" / "nvcc") if cuda_home else "nvcc"
        commands = {"g++": "g++", "nvcc": nvcc, "clang for AMD": _clang()}
        return cls(
            python=platform.python_version(),
            platform=platform.platform(),
            driver=_driver(),
            packages=packages,
            compilers={name: _compiler(command) for name, command in commands.items()},
            kernel_cache=str(cache_root()),
            variables={k: v for k, v in sorted(os.environ.items()) if _VARIABLES.fullmatch(k)},
        )


def _clang() -> str | None:
    try:
        return find_clang()
    except CompileError:
        return None


def _compiler(command: str | None) -> str | None:
    if (path := command and shutil.which(command)) is None:
        return None
    version = re.search(r"\d+\.\d+\.\d+", _output(path, "--version"))
    return f"{version[0] if version else 'an unknown version'} at {path}"


def _driver() -> str | None:
    for name, module in _DRIVERS.items():
        with suppress(OSError):
            return f"{name} {(module / 'version').read_text().strip()}"
        if module.exists():
            return name
    # WSL and some sandboxes show no kernel module.
    versions = _output("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader").split()
    return f"NVIDIA {versions[0]}" if versions else None


def _output(*command: str) -> str:
    try:
        result = subprocess.run(command, capture_output=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return result.stdout.decode(errors="replace")


def check_tilelang(for_nvidia: bool, seconds: int) -> tuple[str | None, Problem | None]:
    """The CUDA toolkit that TileLang has found, and what is wrong with TileLang."""
    if (version := package_version("tilelang")) is None:
        return None, Problem("TileLang", "it is not installed.", "Run `pip install tilelang`.")
    oldest = _OLDEST_FOR_NVIDIA if for_nvidia else _OLDEST_FOR_AMD
    if Version(version) < oldest:
        return None, Problem("TileLang", f"{version} is older than {oldest}.", UPGRADE_TILELANG)

    seconds = min(seconds, _IMPORT_SECONDS)
    outcome = isolated(probes.import_tilelang, seconds=seconds)
    if stale := outcome.failure and _stale_cache(seconds):
        outcome = isolated(probes.import_tilelang, seconds=seconds)  # or was the disk only slow?
    if outcome.failure is None:
        return outcome.value, None
    if stale:
        remedy = f"That cache is stale. Run `{shell_command('rm', '-r', '--', stale)}`."
        cause = f"{outcome.failure} It imports with an empty cache in place of {stale}."
        return None, Problem("Importing TileLang", cause, remedy, outcome.log)
    return None, Problem.of("Importing TileLang", outcome, REINSTALL_TILELANG)


def _stale_cache(seconds: int) -> str | None:
    """The cache without which TileLang imports."""
    for variable, default in _CACHES.items():
        folder = Path(os.environ.get(variable) or default).expanduser()
        if folder.is_dir():
            with tempfile.TemporaryDirectory() as empty:
                retry = isolated(
                    probes.import_tilelang, seconds=seconds, variables={variable: empty}
                )
            if retry.failure is None:
                return str(folder)
    return None
