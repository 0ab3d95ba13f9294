"""What a quantized model is written as in each format, and what a format cannot hold."""

import functools
from collections.abc import Mapping
from typing import Any

import torch

from nvfp4_linear.checkpoint.base import (
    FP8_INPUT_SCALE,
    FP8_SCALE,
    FP8_WEIGHT,
    Contents,
    Format,
    checked_scale,
    our_kv_name,
)
from nvfp4_linear.checkpoint.native import Native
from nvfp4_linear.checkpoint.scheme import Scheme, Storage
from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.format import BLOCK
from nvfp4_linear.weight import NVFP4Weight
from weight_tools.folder.header import Spec
from weight_tools.folder.job import Step, Write
from weight_tools.folder.json_file import CONFIG
from weight_tools.folder.reader import Reader
from weight_tools.model.fp8 import scale_grid
from weight_tools.model.roles import Role
from weight_tools.model.settings import unquantized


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


def input_scale_name(form: type[Format], layer: str, scheme: Scheme) -> str:
    return f"{layer}.{FP8_INPUT_SCALE if scheme.storage == Storage.FP8 else form.names.input_scale}"


def scalar_spec(form: type[Format]) -> Spec:
    return Spec(torch.float32, form.scalar_shape)


def layer_specs(
    form: type[Format], layer: str, scheme: Scheme, shape: tuple[int, ...]
) -> dict[str, Spec]:
    """The tensors that a quantized layer must have."""
    if scheme.storage == Storage.FP8:
        down, across = scale_grid(shape, scheme.tile)
        specs = {
            FP8_WEIGHT: Spec(torch.float8_e4m3fn, shape),
            FP8_SCALE: Spec(torch.float32, form.fp8_scale_shape(scheme, (down, across))),
        }
    else:
        specs = _nvfp4_specs(form, *shape)
    specs = {f"{layer}.{name}": spec for name, spec in specs.items()}
    if scheme.activations == "static":
        specs[input_scale_name(form, layer, scheme)] = scalar_spec(form)
    return specs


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


@functools.cache
def _nvfp4_specs(form: type[Format], rows: int, columns: int) -> dict[str, Spec]:
    """Asks the format to store a matrix of no rows, which costs nothing."""
    stored = form.stored_weight(NVFP4Weight.zeros(0, columns, "cpu"))
    return {
        name: Spec(tensor.dtype, (rows, tensor.shape[1])) if tensor.ndim == 2 else Spec.of(tensor)
        for name, tensor in stored.items()
    }
