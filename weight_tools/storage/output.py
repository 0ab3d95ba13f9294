"""An output folder that appears whole or not at all.

It is built in a hidden folder beside it, which outlives an interruption:

    .OUT.incomplete/   lock       held by the run that is writing
                       journal    the steps that are done
                       model/     becomes OUT
                       replaced/  the old OUT, for the moment in which the two change places
                       discarded/ the same, once the user's files have been carried over
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock, Timeout
from rich.filesize import decimal

from nvfp4_linear.checkpoint.shards import config_file, container_in
from nvfp4_linear.errors import NVFP4Error
from weight_tools.storage.journal import Journal
from weight_tools.storage.leftovers import carry_over
from weight_tools.terminal import note


@dataclass(frozen=True)
class Output:
    path: Path
    source: Path
    overwrite: bool = False
    set_aside: list[Path] = field(default_factory=list)  # by `carry_over`, once `staged` has ended

    @property
    def draft(self) -> Path:
        """Where the files are written."""
        return self._stage / "model"

    @property
    def _target(self) -> Path:
        return _real(self.path)

    @property
    def _stage(self) -> Path:
        return self._target.with_name(f".{self._target.name}.incomplete")

    def check(self) -> None:
        """Refuse an output that would change the source, or replace anything unasked."""
        target = self._target
        if target.is_relative_to(_real(self.source)):
            raise NVFP4Error(
                f"The output {self.path} is inside the source {self.source}, which is never "
                "changed. Name a folder outside it with -o."
            )
        if not target.exists():
            return
        if not target.is_dir() or any(target.iterdir()):
            self._check_replacing(target)
        if target.is_mount() or Path.cwd().is_relative_to(target):
            raise NVFP4Error(
                f"{self.path} is a mount point or holds the current folder, so the finished model "
                "cannot take its place. Name a new folder inside it with -o."
            )

    def shortage(self, size: int) -> str | None:
        """A message, if the disk lacks room for `size` bytes. An earlier draft counts as room."""
        nearest = next(folder for folder in self._target.parents if folder.exists())
        drafted = sum(path.stat().st_blocks * 512 for path in self.draft.glob("*.safetensors"))
        if (free := shutil.disk_usage(nearest).free) + drafted >= size:
            return None
        return (
            f"{self.path} needs {decimal(size - drafted)}, but its disk has {decimal(free)} free. "
            "Make room, or name another place with -o."
        )

    @contextmanager
    def staged(self, fingerprint: str) -> Iterator[Journal]:
        """Open the draft of this job, and put it in the output's place on success.

        After any failure, a draft stays if its journal has entries. Write config.json last: nothing
        loads a folder without one.
        """
        journal = Journal(self._stage / "journal")
        try:
            with self._locked():
                is_published = False
                try:
                    self._settle_replaced()
                    self.check()
                    had_work = journal.records_work()
                    journal.open(fingerprint)
                    if had_work and not journal.entries:
                        note("The interrupted run had other options or files, so this starts anew.")
                    if not journal.entries:
                        _remove(self.draft)
                    self.draft.mkdir(exist_ok=True)
                    yield journal
                    self._publish()
                    is_published = True
                finally:
                    self._settle_replaced()
                    if is_published or not journal.records_work():
                        _remove(self.draft)
                        shutil.rmtree(self._stage, ignore_errors=True)
                    elif journal.entries:
                        note(f"The finished steps are kept in {self._stage}, to resume from.")
        except OSError as error:
            remedy = "Mend that, or name another place with -o."
            if (self._stage / "replaced").exists():
                remedy = f"Mend that and run the same command: {self._stage} holds the old files."
            elif journal.entries:
                remedy = "Mend that and run the same command to resume."
            raise NVFP4Error(f"{self.path} was not written: {error}. {remedy}") from None

    def flush(self) -> None:
        """Without this, a power cut could leave the final name on files that are partly zeros."""
        for path in (*self.draft.rglob("*"), self.draft):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def _check_replacing(self, target: Path) -> None:
        is_model = config_file(target).is_file() and container_in(target)
        if not is_model:
            raise NVFP4Error(
                f"{self.path} already exists, and is not a model, so it is never replaced. "
                "Remove it, or name another folder with -o."
            )
        if not self.overwrite:
            raise NVFP4Error(
                f"{self.path} already exists. Pass --overwrite to replace it, or name another "
                "folder with -o."
            )
        for path in (self.source, *self.source.iterdir()):  # a source's files may be links
            if _real(path).is_relative_to(target):
                raise NVFP4Error(
                    f"{self.path} holds the source's {path.name}, so replacing it would destroy "
                    "the source. Name another folder with -o."
                )

    @contextmanager
    def _locked(self) -> Iterator[None]:
        self._stage.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self._stage / "lock").acquire(timeout=0)
        except Timeout:
            raise NVFP4Error(
                f"Another run is writing {self.path}. Wait for it, or name another folder with -o."
            ) from None
        with lock:
            yield

    def _publish(self) -> None:
        self.flush()
        if self._target.is_dir():  # a private folder stays so
            shutil.copymode(self._target, self.draft)
        if self.overwrite and self._target.exists():
            self.check()
            self._target.rename(self._stage / "replaced")
        self.draft.rename(self._target)  # fails if files have appeared there meanwhile

    def _settle_replaced(self) -> None:
        """Put the old output back, unless the new one has taken its place."""
        replaced, discarded = self._stage / "replaced", self._stage / "discarded"
        if replaced.exists() and (self.draft.exists() or not self._target.exists()):
            replaced.rename(self._target)
        elif replaced.exists():
            self.set_aside.extend(carry_over(replaced, self._target))
            replaced.rename(discarded)
        _remove(discarded)


def _remove(model: Path) -> None:
    """The config goes first, so that a half-removed model never looks whole."""
    config_file(model).unlink(missing_ok=True)
    shutil.rmtree(model, ignore_errors=True)


def _real(path: Path) -> Path:
    """Like Path.resolve, which before Python 3.13 raises RuntimeError on a loop of links."""
    return Path(os.path.realpath(path))
