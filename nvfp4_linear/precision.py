"""The `activations` setting: a precision, and for two of them a way to round to FP4.

"auto-search" and "fp4-search" are "auto" and "fp4", except that wherever activations go to FP4,
each block takes the better of two scales.
"""

PRECISIONS = ("auto", "a16", "fp8", "fp4")
_SEARCH = "-search"


def precision_of(activations: str) -> str:
    return activations.removesuffix(_SEARCH)


def searches(activations: str) -> bool:
    return activations.endswith(_SEARCH)


def with_search(activations: str) -> str:
    """Unchanged, if it never rounds to FP4."""
    return activations + _SEARCH if activations in ("auto", "fp4") else activations


SETTINGS = tuple(dict.fromkeys([*PRECISIONS, *map(with_search, PRECISIONS)]))


def settle(given: str | None, default: str | None) -> str:
    """The user's precision goes before a checkpoint's `default`, but keeps its way to round."""
    setting = given or default or "auto"
    return with_search(setting) if default and searches(default) else setting
