"""An output folder that appears whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.filesize import decimal

from nvfp4_linear.errors import NVFP4Error


def check_output(output: Path, source: Path) -> None:
    """Refuse an output that would change the source or replace anything but an empty folder."""
    target = _real(output)
    if target.is_relative_to(_real(source)):
        raise NVFP4Error(
            f"The output {output} is inside the source {source}, which is never changed. "
            "Name a folder outside it with -o."
        )
    if not target.exists():
        return
    if not target.is_dir() or any(target.iterdir()):
        raise NVFP4Error(f"{output} already exists. Remove it, or name another folder with -o.")
    if target.is_mount() or target == Path.cwd():
        raise NVFP4Error(
            f"{output} is a mount point or the current folder, so the finished model cannot take "
            "its place. Name a new folder inside it with -o."
        )


@contextmanager
def staged(output: Path, size: int) -> Iterator[Path]:
    """Yield a hidden folder, with room for `size` bytes, that becomes `output` on success.

    A kill leaves it behind, so write config.json last: nothing loads a folder without one.
    """
    target = _real(output)
    stage = target.with_name(f".incomplete-{secrets.token_hex(4)}")
    try:
        stage.mkdir(parents=True)
        if (free := shutil.disk_usage(stage).free) < size:
            raise NVFP4Error(
                f"{output} needs {decimal(size)}, but its disk has {decimal(free)} free. "
                "Make room, or name another place with -o."
            )
        yield stage
        for path in (*stage.rglob("*"), stage):
            _flush(path)
        stage.rename(target)  # fails if files have appeared there meanwhile
    except OSError as error:
        raise NVFP4Error(
            f"{output} was not written: {error}. Mend that, or name another place with -o."
        ) from None
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def _real(path: Path) -> Path:
    """Like Path.resolve, which before Python 3.13 raises RuntimeError on a loop of links."""
    return Path(os.path.realpath(path))


def _flush(path: Path) -> None:
    """Without this, a power cut could leave the final name on files that are partly zeros."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
