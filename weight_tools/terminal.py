"""Text for the terminal. Paths and tensor names come from outside, and are only ever shown."""

import logging
import os
import shlex
import sys
import textwrap
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from time import monotonic
from typing import Protocol

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

LOG_SECONDS = 60  # the longest that a log stays silent


def plain(text: str) -> str:
    """`text` on one line, with control characters spelled out so that no terminal obeys them."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def note(text: str) -> None:
    print(plain(text), file=sys.stderr)


def shell_command(*words: str) -> str:
    """A printable command line that a shell reads back as `words`."""
    return " ".join(map(_quote, words))


def _quote(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(word)) + "'"


def gist(error: BaseException) -> str:
    """Another library's error, short enough to quote in one of ours."""
    return textwrap.shorten(str(error)[:1000], 300).rstrip(".") or type(error).__name__


class _PlainRecord(logging.LogRecord):
    def getMessage(self) -> str:
        return plain(super().getMessage())


@contextmanager
def plain_logging() -> Iterator[None]:
    """Other libraries quote a model's files in their logs and warnings."""
    make_record, format_warning = logging.getLogRecordFactory(), warnings.formatwarning
    logging.setLogRecordFactory(_PlainRecord)
    warnings.formatwarning = lambda message, *_, **__: f"warning: {plain(str(message))}\n"
    try:
        yield
    finally:
        logging.setLogRecordFactory(make_record)
        warnings.formatwarning = format_warning


class Advance(Protocol):
    def __call__(self, amount: int, layer: str = "", /) -> None:
        """So much more is done, and the work has reached this layer."""


class _Meter:
    """The rate is the mean over this run, which does not count what an earlier run did."""

    def __init__(self, stage: str, total: int, unit: str, done: int) -> None:
        self.stage, self.total, self.unit, self.done, self.layer = stage, total, unit, done, ""
        self._resumed = done
        self._started = self._advanced = monotonic()

    def advance(self, amount: int, layer: str = "") -> None:
        self.layer = layer or self.layer
        if amount:
            self.done, self._advanced = self.done + amount, monotonic()

    def __str__(self) -> str:
        facts = [f"{self.done * 100 // self.total if self.total else 100}%"]
        if self.layer and self.done < self.total:
            facts.append(plain(self.layer))
        if self.done > self._resumed and self._advanced > self._started:
            each = (self._advanced - self._started) / (self.done - self._resumed)
            left = (self.total - self.done) * each - (monotonic() - self._advanced)
            rate = f"{each:.1f} s/{self.unit}" if each > 1 else f"{1 / each:.1f} {self.unit}s/s"
            facts += rate, f"{timedelta(seconds=max(0, round(left)))} left"
        return f"{self.stage}: {', '.join(facts)}"

    def __rich__(self) -> Table:
        row = Table.grid(padding=(0, 1))
        row.add_row(ProgressBar(self.total, self.done, width=12), Text(str(self), overflow="fold"))
        return row


@contextmanager
def progress(stage: str, total: int, unit: str = "step", done: int = 0) -> Iterator[Advance]:
    """Show the stage, the layer, the rate and the time left on stderr.

    A terminal gets a bar. A log gets a line for each tenth, and one every LOG_SECONDS.
    """
    console = Console(stderr=True, markup=False, highlight=False, emoji=False)
    meter = _Meter(stage, total, unit, done)
    if console.is_interactive:
        with Live(meter, console=console):
            yield meter.advance
        return

    def advance(amount: int, layer: str = "") -> None:
        meter.advance(amount, layer)
        if amount and meter.done * 10 // total > (meter.done - amount) * 10 // total:
            console.out(meter)

    def repeat() -> None:
        while not ended.wait(LOG_SECONDS):
            console.out(meter)

    ended = threading.Event()
    threading.Thread(target=repeat, daemon=True).start()
    try:
        yield advance
    finally:
        ended.set()
