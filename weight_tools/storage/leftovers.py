"""Carry a user's files over from a replaced model's folder. Only its config and weights may go."""

import filecmp
import itertools
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from nvfp4_linear.checkpoint.modelopt import SETTINGS_FILE
from nvfp4_linear.checkpoint.shards import config_file, container_in, read_index
from nvfp4_linear.errors import NVFP4Error
from weight_tools.storage.side_files import is_loaded


def carry_over(old: Path, new: Path) -> list[Path]:
    """Move files to the same place in `new`. It may be repeated after an interruption.

    A file that differs from the new model's, or that loaders would take for a part of it, goes
    into a hidden folder there instead. Gives those.
    """
    names = (f".replaced-{number}" for number in itertools.count(1))
    attic = new / next(name for name in names if not _is_in(name, old) and not _is_in(name, new))
    set_aside = []
    for path in list(_leftovers(old, new, _model_files(old))):
        name = path.relative_to(old).as_posix()
        place = new / name
        if _is_in(name, new) or is_loaded(name):
            set_aside.append(place := attic / name)
            place.parent.mkdir(parents=True, exist_ok=True)
        path.rename(place)
    return set_aside


def _model_files(folder: Path) -> set[Path]:
    names = {config_file(folder).name, SETTINGS_FILE}
    if container := container_in(folder):
        names.update(container)
        with suppress(NVFP4Error):  # the shards of a damaged index are kept
            listed = (read_index(folder / container.index_file) or {}).values()
            names.update(n for n in listed if Path(n).suffix == Path(container.single_file).suffix)
    return {folder / name for name in names if not (folder / name).is_dir()}


def _leftovers(old: Path, new: Path, model_files: set[Path]) -> Iterator[Path]:
    """The files and whole folders in `old` that `new` has no copy of."""
    for path in sorted(set(old.iterdir()) - model_files):
        twin = new / path.name
        if path.is_dir() and twin.is_dir() and not (path.is_symlink() or twin.is_symlink()):
            yield from _leftovers(path, twin, model_files)
        elif not (path.is_file() and twin.is_file() and filecmp.cmp(path, twin, shallow=False)):
            yield path


def _is_in(name: str, folder: Path) -> bool:
    return os.path.lexists(folder / name)
