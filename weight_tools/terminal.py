"""Text for the terminal. Paths and tensor names come from outside, and are only ever shown."""

import os
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn


def plain(text: str) -> str:
    """`text` on one line, with control characters spelled out so that no terminal obeys them."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def shell_command(*words: str) -> str:
    """A printable command line that a shell reads back as `words`."""
    return " ".join(map(_quote, words))


def _quote(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(word)) + "'"


def first_few(names: Sequence[str], limit: int = 3) -> str:
    """Some of `names`, and how many more there are."""
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


@contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Show progress on stderr: a bar on a terminal, a line for each tenth in a log.

    Yields a function that takes the amount just done.
    """
    console = Console(stderr=True, markup=False, highlight=False, emoji=False)
    columns = label, BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    with Progress(*columns, console=console, disable=not console.is_interactive) as bar:
        task = bar.add_task(label, total=total)
        done = 0

        def advance(amount: int) -> None:
            nonlocal done
            before, done = done, done + amount
            bar.update(task, completed=done)
            if bar.disable and amount and done * 10 // total > before * 10 // total:
                console.print(f"{label}: {done * 100 // total}%")

        yield advance
