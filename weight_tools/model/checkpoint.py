"""A quantized checkpoint in any of the formats: its layers, read in our own terms."""

import functools
import re
from typing import Self

import torch
from torch import Tensor

from nvfp4_linear.checkpoint.base import (
    FP8_INPUT_SCALE,
    FP8_SCALE,
    FP8_WEIGHT,
    Format,
    checked_scale,
    our_kv_name,
)
from nvfp4_linear.checkpoint.formats import read_format
from nvfp4_linear.checkpoint.names import fused_group
from nvfp4_linear.checkpoint.native import Native
from nvfp4_linear.checkpoint.scheme import UNQUANTIZED, W4A4, Scheme, Storage
from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.format import BLOCK
from nvfp4_linear.weight import NVFP4Weight
from weight_tools.model.fp8 import Fp8Weight, fitting_tile, scale_grid
from weight_tools.model.fused import SingleExpertReader, has_fused_codes
from weight_tools.model.roles import Role, find_roles, in_block_order
from weight_tools.model.settings import quantization_settings
from weight_tools.storage.header import Spec
from weight_tools.storage.reader import Reader, check_values, read_config
from weight_tools.storage.source import Source

REMEDY = "Fetch or quantize the checkpoint again."

# Tensors that change what a layer computes. One that we did not account for must not be dropped.
_QUANTIZATION_TENSOR = re.compile(
    r"(weight_scale\w*|weight_packed|qweight|_global_scale|input_scale|_zero_point|_g_idx"
    r"|pre_quant_scale|\.q_scale|\.prob_scale|[kv]_proj\.[kv]_bias)$"
)


class Checkpoint:
    """Opening one reads no values. `check_layer` must pass before a layer is otherwise used."""

    def __init__(self, config: dict, form: Format, reader: Reader) -> None:
        self.config, self.format, self.reader = config, form, reader
        specs = reader.specs
        stored_quantized = {
            name.rpartition(".")[0]
            for name, spec in specs.items()
            if name.rpartition(".")[2] in form.names[1:3]
            or (name.endswith((".weight", f".{form.names.codes}")) and spec.dtype.itemsize == 1)
        }
        as_matrices = {f"{layer}.weight": Spec(torch.float32, (0, 0)) for layer in stored_quantized}
        self.roles = find_roles(config, specs | as_matrices)
        # The layers that are quantized, or that the config says are.
        self.layers = {
            layer: self._scheme(layer)
            for layer, role in self.roles.items()
            if layer in stored_quantized
            or (role == Role.LINEAR and form.scheme(layer) != UNQUANTIZED)
        }
        self.kv_scales = [name for name in in_block_order(specs) if our_kv_name(name)]
        owned = {name for layer in self.layers for name in self.tensors(layer)}
        self.others = in_block_order(specs.keys() - owned - set(self.kv_scales))

    @classmethod
    def open(cls, source: Source) -> Self:
        config = read_config(source.folder)
        if (settings := quantization_settings(source.folder, config)) is None:
            raise NVFP4Error(
                f"{source.folder} is not quantized: its config.json has no quantization_config. "
                "Give an NVFP4 checkpoint, or make one with `weight_tools quantize`."
            )
        try:
            form = read_format(settings)
        except NVFP4Error as error:  # it starts with the name of the file
            raise NVFP4Error(f"{source.folder}/{error}") from None
        reader = source.reader()
        if has_fused_codes(reader.specs):
            reader = SingleExpertReader(reader, config)
        return cls(config, form, reader)

    @property
    def left_alone(self) -> dict[str, Role]:
        return {layer: role for layer, role in self.roles.items() if layer not in self.layers}

    def tensors(self, layer: str) -> list[str]:
        """The stored tensors that make up a quantized layer's weight and scales."""
        is_fp8 = self.layers[layer].storage == Storage.FP8
        leaves = (FP8_WEIGHT, FP8_SCALE, FP8_INPUT_SCALE) if is_fp8 else self.format.names
        names = (self._as_stored(layer, f"{layer}.{leaf}") for leaf in leaves)
        return [name for name in names if name in self.reader.specs]

    def shape(self, layer: str) -> tuple[int, int]:
        rows, columns = self.reader.specs[self._weight_name(layer)].shape
        if self.layers[layer].storage == Storage.FP8:
            return rows, columns
        return rows, self.format.in_features(layer) or -(-2 * columns // BLOCK) * BLOCK

    def check(self) -> None:
        """Raise the first fault that names, shapes and types show."""
        if not self.layers:
            raise NVFP4Error(f"{self.reader.folder} holds no quantized layer. {REMEDY}")
        for layer in self.layers:
            self.check_layer(layer)
        for name in self.others:
            self.check_other(name)

    def check_layer(self, layer: str) -> None:
        scheme, specs, name = self.layers[layer], self.reader.specs, self._weight_name(layer)
        if scheme == UNQUANTIZED:
            raise NVFP4Error(
                f"{layer} is stored quantized, but the config leaves it alone. {REMEDY}"
            )
        if (plain := specs.get(f"{layer}.weight")) and plain.is_wide_float:
            raise NVFP4Error(
                f"{layer}.weight is {plain}, but the config says that it is {scheme.storage}. If "
                "it was left alone, add it to the config's ignore list."
            )
        if name not in specs or len(specs[name].shape) != 2:
            found = specs.get(name, "missing")
            raise NVFP4Error(f"{name} is {found}; expected a matrix in {scheme.storage}. {REMEDY}")
        for name, expected in layer_specs(
            type(self.format), layer, scheme, self.shape(layer)
        ).items():
            found = specs.get(self._as_stored(layer, name), "missing")
            if scheme.storage == Storage.FP8 and name.endswith("scale") and found != "missing":
                continue  # of any float type; the shape is checked as it is read
            is_scalar = found in (Spec(torch.float32, ()), Spec(torch.float32, (1,)))
            if found != expected and not (is_scalar and len(expected.shape) < 2):
                raise NVFP4Error(f"{name} is {found}; expected {expected}. {REMEDY}")

    def check_other(self, name: str) -> None:
        if _QUANTIZATION_TENSOR.search(name):
            raise NVFP4Error(
                f"{name} is no part of an NVFP4 or FP8 matrix as this release reads them. Use this "
                "checkpoint with its own tools, or run `weight_tools quantize` on the original."
            )

    def nvfp4(self, layer: str) -> NVFP4Weight:
        weight = self.format.read_weight(layer, self.reader.read)
        weight.check_padding(f"{layer}.")
        return weight

    def fp8(self, layer: str) -> Fp8Weight:
        name, specs = f"{layer}.{FP8_WEIGHT}", self.reader.specs
        scale = self._as_stored(layer, f"{layer}.{FP8_SCALE}")
        tile = fitting_tile(scale, specs[scale], specs[name], [self.layers[layer].tile])
        return Fp8Weight(name, scale, tile)

    def dequantize(self, layer: str) -> Tensor:
        """A layer's weight as float32 [out, in]."""
        if self.layers[layer].storage == Storage.NVFP4:
            return self.nvfp4(layer).dequantize()
        weight = self.fp8(layer)
        return check_values(weight.name, self.reader.specs[weight.name], weight.read(self.reader))

    def input_scale_name(self, layer: str) -> str | None:
        name = input_scale_name(type(self.format), layer, self.layers[layer])
        return name if name in self.reader.specs else None

    def input_scale(self, layer: str) -> Tensor | None:
        """As a float32 scalar that multiplies."""
        if (name := self.input_scale_name(layer)) is None:
            return None
        stored = self.reader.read(name)
        if self.layers[layer].storage == Storage.NVFP4:
            stored = self.format.our_scale(stored, name)
        return checked_scale(stored, name)

    def unequal_global_scales(self) -> list[list[str]]:
        """The groups of layers that run as one matrix, yet do not share a global scale."""
        groups: dict[str, dict[str, float]] = {}
        for layer, scheme in self.layers.items():
            if scheme.storage == Storage.NVFP4:
                name = f"{layer}.{self.format.names.global_scale}"
                scale = self.format.our_scale(self.reader.read(name), name)
                groups.setdefault(fused_group(layer), {})[layer] = float(scale)
        return [list(group) for group in groups.values() if len(set(group.values())) > 1]

    def _scheme(self, layer: str) -> Scheme:
        """In our own format, only its tensors show that a layer's activations were calibrated."""
        scheme = self.format.scheme(layer)
        if isinstance(self.format, Native) and scheme != UNQUANTIZED:
            is_calibrated = f"{layer}.{self.format.names.input_scale}" in self.reader.specs
            return W4A4 if is_calibrated and self.format.config.activations != "a16" else scheme
        return scheme

    def _as_stored(self, layer: str, name: str) -> str:
        """FP8 scales may have DeepSeek's name, which ends in _inv though they still multiply."""
        is_fp8_scale = self.layers[layer].storage == Storage.FP8 and name.endswith(FP8_SCALE)
        specs, other = self.reader.specs, f"{name}_inv"
        return other if is_fp8_scale and name not in specs and other in specs else name

    def _weight_name(self, layer: str) -> str:
        is_fp8 = self.layers[layer].storage == Storage.FP8
        return f"{layer}.{FP8_WEIGHT if is_fp8 else self.format.names.codes}"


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


@functools.cache
def _nvfp4_specs(form: type[Format], rows: int, columns: int) -> dict[str, Spec]:
    """Asks the format to store a matrix of no rows, which costs nothing."""
    stored = form.stored_weight(NVFP4Weight.zeros(0, columns, "cpu"))
    return {
        name: Spec(tensor.dtype, (rows, tensor.shape[1])) if tensor.ndim == 2 else Spec.of(tensor)
        for name, tensor in stored.items()
    }
