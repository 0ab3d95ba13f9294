"""Notice that a source's files change during a run."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Self

from weight_tools.storage.journal import TransientError


class Stamp(NamedTuple):
    size: int
    modified: int
    touched: int  # the ctime, which a writer cannot put back

    @classmethod
    def of(cls, path: Path) -> Self | None:
        try:
            status = path.stat()
        except OSError:
            return None
        return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class Stamps:
    """Take them before the files are first read."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.of = {path: Stamp.of(path) for path in paths}

    def check(self, *paths: Path) -> None:
        """These files, or else all."""
        for path in paths or self.of:
            if Stamp.of(path) != self.of[path]:
                raise changed(path)

    @contextmanager
    def reading(self, path: Path) -> Iterator[None]:
        """Also checks first, since reading a mapped file that has shrunk is fatal."""
        self.check(path)
        try:
            yield
        finally:
            self.check(path)


def changed(path: Path) -> TransientError:
    return TransientError(
        f"{path} changed while it was read. Run again once nothing is writing to the model."
    )
