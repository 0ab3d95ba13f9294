"""What every new checkpoint needs: its config, its copied tensors, and a format that holds it."""

from collections.abc import Mapping
from typing import Any

from nvfp4_linear.checkpoint.base import (
    Contents,
    Format,
    checked_scale,
    our_kv_name,
)
from nvfp4_linear.checkpoint.native import Native
from nvfp4_linear.checkpoint.scheme import Scheme, Storage
from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.format import BLOCK
from weight_tools.model.checkpoint import scalar_spec
from weight_tools.model.roles import Role
from weight_tools.model.settings import unquantized
from weight_tools.storage.files import CONFIG
from weight_tools.storage.header import Spec
from weight_tools.storage.job import Step, Write
from weight_tools.storage.reader import Reader, checked_pieces


def obstacle(target: type[Format], scheme: Scheme, columns: int, role: Role | None) -> str | None:
    """Why `target` cannot hold a layer, if it cannot."""
    if not target.can_hold(scheme):
        return f"it is {scheme}" + (" with scales of another kind" if target is not Native else "")
    if role == Role.EMBEDDING or (role == Role.HEAD_OR_ROUTER and target is Native):
        return f"{role} are not quantized in it"
    if target is Native:
        return None
    if role == Role.CONV1D:
        return "it is a Conv1D, which that format's loaders do not know"
    if scheme.storage == Storage.NVFP4 and columns % BLOCK:
        return f"its {columns} columns are not a multiple of {BLOCK}"
    return None


def cannot_hold(target: type[Format], obstacles: Mapping[str, str], remedy: str) -> NVFP4Error:
    (layer, reason), *rest = obstacles.items()
    more = f" (nor {len(rest)} more layers)" if rest else ""
    return NVFP4Error(f"The {target.name} format cannot hold {layer}{more}: {reason}. {remedy}")


def copy_step(name: str, spec: Spec) -> Step:
    """Copy a tensor, in the type of `spec`."""

    def run(reader: Reader, write: Write) -> None:
        for piece in checked_pieces(reader, name):
            write(name, piece.to(spec.dtype))

    return Step({name: spec}, run)


def kv_scale_step(target: type[Format], name: str) -> Step:
    new_name = target.stored_kv_name(our_kv_name(name) or name)

    def run(reader: Reader, write: Write) -> None:
        write(new_name, checked_scale(reader.read(name), name))

    return Step({new_name: scalar_spec(target)}, run)


def ignore_list(left_alone: Mapping[str, Role]) -> list[str]:
    return [layer for layer, role in left_alone.items() if role != Role.EMBEDDING]


def json_files(
    target: type[Format], config: Mapping[str, Any], contents: Contents
) -> dict[str, dict[str, Any]]:
    settings = {"quantization_config": target.quantization_config(contents)}
    return {CONFIG: unquantized(config) | settings} | target.other_files(contents)
