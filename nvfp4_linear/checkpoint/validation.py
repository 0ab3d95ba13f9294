"""Check a part of a config against its pydantic model, with errors that a user can act on."""

import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from nvfp4_linear.errors import NVFP4Error

IN_CONFIG = "config.json: quantization_config"
REMEDY = "Correct it, or quantize the model again."


class Section(BaseModel):
    """An object in a config. Keys that it does not name are passed over."""

    model_config = ConfigDict(frozen=True, strict=True)


SectionType = TypeVar("SectionType", bound=Section)


def validated(model: type[SectionType], content: object, where: str = IN_CONFIG) -> SectionType:
    try:
        return model.model_validate(content)
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join([where, *map(str, fault["loc"])])
        if fault["type"] == "missing":
            raise NVFP4Error(f"{key} is missing. {REMEDY}") from None
        found = reprlib.repr(fault["input"])
        raise NVFP4Error(f"{key} is {found}: {fault['msg']}. {REMEDY}") from None


@contextmanager
def located(where: str) -> Iterator[None]:
    try:
        yield
    except NVFP4Error as error:
        raise NVFP4Error(f"{where}: {error}") from None


def unsupported(where: str, found: object, expected: str) -> NVFP4Error:
    """For a sound checkpoint of a kind that this release does not read."""
    return NVFP4Error(
        f"{where} is {reprlib.repr(found)}; expected {expected}. Use this checkpoint with its own "
        "tools, or run `weight_tools quantize` on the original model."
    )
