"""Limits on the counts in a config. transformers makes an object for each thing that they count."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nvfp4_linear.errors import NVFP4Error

_LIMITS = {
    re.compile(r"(num|n)_(\w+_)?(layers?|blocks)|\w*coder_layers|depths?"): 10_000,
    re.compile(r"(moe_)?(num|n)_(\w+_)?(experts|heads?|labels)"): 100_000,
}


def refuse_absurd_counts(path: Path, config: dict[str, Any]) -> None:
    for key, value in _numbers(config):
        for keys, limit in _LIMITS.items():
            if value > limit and keys.fullmatch(key):
                raise NVFP4Error(
                    f"{path} gives {key} as {value!s:.40}, above the limit of {limit:,}. Correct "
                    "it, or fetch the model again."
                )


def _numbers(content: Any, key: str = "") -> Iterator[tuple[str, float]]:
    """Those of the config and of its sections, whose keys are settings and not a user's names."""
    if isinstance(content, dict) and (not key or key.endswith("config")):
        for inner, value in content.items():
            yield from _numbers(value, inner or "_")
    elif isinstance(content, list):
        for value in content:
            yield from _numbers(value, key)
    elif isinstance(content, int | float):
        yield key, content
