"""What a model's config says, wherever in it a model may say so."""

from collections.abc import Iterator, Mapping
from typing import Any


def setting(config: Mapping[str, Any], *keys: str) -> Any:
    """The first of these keys that has a value, for the whole model or its language model."""
    values = (section.get(key) for section in _sections(config) for key in keys)
    return next((value for value in values if value), None)


def model_type(config: Mapping[str, Any]) -> str:
    """The language model's type."""
    return str([*_sections(config)][-1].get("model_type") or config.get("model_type"))


def _sections(config: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    yield config
    if isinstance(text := config.get("text_config"), dict):
        yield text
