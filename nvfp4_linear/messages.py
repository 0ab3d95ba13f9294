"""Lists of names, short enough for a message."""

from collections.abc import Sequence


def first_few(names: Sequence[str], limit: int = 3) -> str:
    """Some of `names`, and how many more there are."""
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def listed(names: Sequence[str]) -> str:
    """For the library's log and errors, which quote a module's name."""
    return first_few([*map(repr, names)], 8)
