"""An unquantized or FP8 model, seen as float layers that are each [out, in]."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from nvfp4_linear.checkpoint.base import our_kv_name
from nvfp4_linear.checkpoint.formats import format_of, read_format
from nvfp4_linear.checkpoint.modelopt import SETTINGS_FILE
from nvfp4_linear.checkpoint.scheme import WHOLE, Storage
from nvfp4_linear.checkpoint.validation import Section, validated
from nvfp4_linear.errors import NVFP4Error
from weight_tools.model.fp8 import FP8_DTYPES, Fp8Weight, Tile, fitting_tile
from weight_tools.model.roles import Role, find_roles, in_block_order
from weight_tools.model.settings import model_dtype, quantization_settings
from weight_tools.model.views import View, split_experts
from weight_tools.storage.files import CONFIG
from weight_tools.storage.header import Spec
from weight_tools.storage.reader import Reader, read_config

_FP8_METHODS = ("fp8", "fbgemm_fp8")
_QUANTIZED_TENSOR = re.compile(r"(qweight|weight_packed|weight_scale\w*|proj_blocks)$")
_FP8_INPUT_SCALE = re.compile(r"[._](input|activation)_scale(_ub)?$")
_USE_THE_ORIGINAL = "Give the original bfloat16, float16, float32 or FP8 model."


class _Fp8Settings(Section):
    weight_block_size: list[PositiveInt] | None = Field(None, min_length=2, max_length=2)


class OriginalConfig:
    """Refuses what the small files give away, before any weights are downloaded."""

    def __init__(self, folder: Path) -> None:
        self.json = read_config(folder)
        if (path := folder / "adapter_config.json").exists():
            raise NVFP4Error(
                f"{path} describes an adapter, which would be lost. Merge it into the weights, or "
                "quantize the base model alone."
            )
        settings = quantization_settings(folder, self.json)
        self.is_fp8 = settings is not None
        declared = _fp8_tiles(folder, settings) if self.is_fp8 else []
        self.fp8_tiles = [*declared, (WHOLE, WHOLE), (1, WHOLE)]


class Original:
    def __init__(
        self,
        config: Mapping[str, Any],
        specs: Mapping[str, Spec],
        fp8: Mapping[str, Fp8Weight] | None = None,
    ) -> None:
        self.config = config
        self.specs = {name: specs[name] for name in in_block_order(specs)}  # as floats
        self.fp8 = fp8 or {}
        self.roles = find_roles(config, self.specs)
        # Each tensor of a layer that can be quantized, under the name that it will be stored by.
        self.views = {
            f"{layer}.weight": View(f"{layer}.weight", transposed=role == Role.CONV1D)
            for layer, role in self.roles.items()
            if role in (Role.LINEAR, Role.CONV1D)
        }
        self.views |= split_experts(config, self.specs)

    @classmethod
    def from_stored(cls, config: OriginalConfig, stored: Mapping[str, Spec]) -> Self:
        """Fold FP8 scales into their weights, and refuse tensors quantized in any other way."""
        is_scaled = config.is_fp8 or any("scale" in name.rpartition(".")[2] for name in stored)
        fp8 = {
            name: _fp8_weight(name, stored, config.fp8_tiles, is_scaled)
            for name, (dtype, shape) in stored.items()
            if dtype in FP8_DTYPES and len(shape) in (2, 3) and not _QUANTIZED_TENSOR.search(name)
        }
        scales = {weight.scale for weight in fp8.values()}
        dtype, specs = model_dtype(config.json) or torch.bfloat16, {}
        for name, spec in stored.items():
            if name in scales or (fp8 and _FP8_INPUT_SCALE.search(name)):
                continue
            is_integer_weight = name.endswith(".weight") and not spec.dtype.is_floating_point
            if is_integer_weight or _QUANTIZED_TENSOR.search(name):
                raise NVFP4Error(
                    f"{name} ({spec.dtype}) shows that the model is already quantized. "
                    + _USE_THE_ORIGINAL
                )
            specs[name] = Spec(dtype, spec.shape) if spec.dtype in FP8_DTYPES else spec
        return cls(config.json, specs, fp8)

    @property
    def kv_scales(self) -> list[str]:
        """Those of an FP8 model, which stay true whatever the weights are stored in."""
        return [name for name in self.specs if our_kv_name(name)] if self.fp8 else []

    def has(self, name: str) -> bool:
        return name in self.views or name in self.specs

    def shape(self, name: str) -> tuple[int, ...]:
        view = self.views.get(name, View(name))
        return view.shape(self.specs[view.tensor])

    def read(self, reader: Reader, name: str) -> Tensor:
        """A layer's weight or bias. FP8 comes as float32, so that it is rounded only once."""
        view = self.views.get(name, View(name))
        if view.tensor in self.fp8:
            return view.cut(self.fp8[view.tensor].read(reader, view.expert))
        return view.cut(reader.read(view.tensor, view.expert))


def _fp8_tiles(folder: Path, settings: Any) -> list[Tile]:
    """The tiles that an FP8 model's config declares. Any other quantized model is refused."""
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    if method in _FP8_METHODS:
        block = validated(_Fp8Settings, settings).weight_block_size
        return [(block[0], block[1])] if block else []
    remedy, form = _USE_THE_ORIGINAL, format_of(settings)
    try:
        schemes = read_format(settings).schemes
    except NVFP4Error:
        schemes = frozenset()
    if schemes and all(scheme.storage == Storage.FP8 for scheme in schemes):
        return sorted(scheme.tile for scheme in schemes)
    if schemes:
        remedy = "Serve it as it is, or change its format with `weight_tools convert`."
    in_other_file = isinstance(settings, dict) and "quantization" in settings
    found = form.name if form else method or "by an unknown method"
    if form and (detail := settings.get("format") or settings.get("quant_algo")):
        found = f"{found}, {detail}"
    raise NVFP4Error(
        f"{folder / (SETTINGS_FILE if in_other_file else CONFIG)} says that the model is already "
        f"quantized ({found}). {remedy}"
    )


def _fp8_weight(
    name: str, stored: Mapping[str, Spec], tiles: list[Tile], needs_scale: bool
) -> Fp8Weight:
    for scale in (f"{name}_scale_inv", f"{name}_scale"):  # despite its name, the first multiplies
        if scale in stored:
            tile = fitting_tile(scale, stored[scale], stored[name], tiles)
            return Fp8Weight(name, scale, tile)
    if needs_scale:
        raise NVFP4Error(
            f"{name} is FP8, but has no {name}_scale or {name}_scale_inv beside it. Fetch the "
            "model again, or give its bfloat16 original."
        )
    return Fp8Weight(name)
