"""Regular expressions from a config or a user, with limits on their size and their time.

`re` cannot be stopped once it backtracks, so `regex` matches them, as it does in vLLM.
"""

import re
import reprlib
import time
from collections.abc import Callable, Collection
from types import ModuleType

import regex

from nvfp4_linear.errors import NVFP4Error

PREFIX = "re:"
MOST_CHARACTERS = 250_000  # in one list of patterns
MOST_SECONDS = 2.0  # of the CPU's, in hand at any time
SECONDS_PER_LAYER = 0.01  # earned back; a usual pattern takes microseconds

_SIMPLIFY = "Use simpler patterns, or name the layers."
_REPEAT = re.compile(r"([)\s]?)(?:\+|\{\s*0*(\d{1,10})[\d\s,]*\})")


class Expressions:
    """Patterns that start with `re:`. Each is matched from the start of a name."""

    def __init__(self, patterns: Collection[str]) -> None:
        refuse_long_patterns(patterns)
        for pattern in patterns:
            _compile(re, pattern)  # it is the stricter, and unrolls nothing
        refuse_long_patterns(patterns, _unrolled_length)
        self._compiled = {pattern: _compile(regex, pattern) for pattern in patterns}
        self._seconds = MOST_SECONDS

    def match(self, *names: str) -> str | None:
        """The first pattern that matches any of a layer's names."""
        seconds = min(self._seconds + SECONDS_PER_LAYER, MOST_SECONDS)
        deadline = time.thread_time() + seconds
        try:
            for pattern, compiled in self._compiled.items():
                try:
                    if (seconds := deadline - time.thread_time()) <= 0:
                        raise TimeoutError
                    if any(compiled.match(name, timeout=seconds) for name in names):
                        return pattern
                except (TimeoutError, MemoryError):
                    raise NVFP4Error(
                        f"The pattern {_shown(pattern)} passed the limit of {MOST_SECONDS:g} s on "
                        f"matching, at {names[0]}. {_SIMPLIFY}"
                    ) from None
            return None
        finally:
            self._seconds = max(0, deadline - time.thread_time())


def refuse_long_patterns(patterns: Collection[str], length: Callable[[str], float] = len) -> None:
    if sum(map(length, patterns)) > MOST_CHARACTERS:
        raise NVFP4Error(
            f"Patterns such as {_shown(max(patterns, key=length))} pass the limit of "
            f"{MOST_CHARACTERS:,} characters in all, with repeats written out. {_SIMPLIFY}"
        )


def _unrolled_length(pattern: str) -> float:
    """A bound. `regex` copies what must repeat, so nested repeats multiply its memory."""
    length, copies = len(pattern), 1.0
    for after_group, least in _REPEAT.findall(pattern):
        if after_group:
            copies *= int(least or 1) + 1
        else:
            length += int(least or 1)
    return length * copies


def _compile(library: ModuleType, pattern: str) -> regex.Pattern:
    try:
        return library.compile(pattern.removeprefix(PREFIX))
    except (re.error, regex.error, ValueError, OverflowError, RecursionError) as error:
        raise NVFP4Error(
            f"The ignore pattern {_shown(pattern)} is not a valid regular expression: {error}. "
            "Correct it, or drop 're:' to use a name or glob."
        ) from None


def _shown(pattern: str) -> str:
    return repr(pattern) if len(pattern) < 200 else reprlib.repr(pattern)
