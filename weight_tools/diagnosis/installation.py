"""Check that TileLang imports, and is new enough."""

import os
import tempfile
from pathlib import Path

from packaging.version import Version

from weight_tools.diagnosis import probes
from weight_tools.diagnosis.isolation import isolated
from weight_tools.diagnosis.problems import REINSTALL_TILELANG, UPGRADE_TILELANG, Problem
from weight_tools.terminal import shell_command
from weight_tools.versions import package_version

_OLDEST_FOR_AMD, _OLDEST_FOR_NVIDIA = Version("0.1.10"), Version("0.1.12")
_IMPORT_SECONDS = 120
# Importing tvm-ffi may load, build or wait for an extension in one of these.
_CACHES = {
    "TVM_FFI_CACHE_DIR": "~/.cache/tvm-ffi",
    "TORCH_EXTENSIONS_DIR": "~/.cache/torch_extensions",
}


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
