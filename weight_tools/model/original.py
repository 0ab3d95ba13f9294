"""A model in floats, FP8 or MXFP4, seen as float layers that are each [out, in]."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from nvfp4_linear.checkpoint.experts import Layout, View, split_experts
from nvfp4_linear.checkpoint.formats import format_of
from nvfp4_linear.checkpoint.headers import Spec
from nvfp4_linear.checkpoint.index import Index
from nvfp4_linear.checkpoint.layer import FP8_DTYPES, Layer, part_of
from nvfp4_linear.checkpoint.modelopt import SETTINGS_FILE
from nvfp4_linear.checkpoint.names import attention_scale_names, in_block_order
from nvfp4_linear.checkpoint.policy import Role, find_roles
from nvfp4_linear.checkpoint.scheme import MXFP4, Storage
from nvfp4_linear.checkpoint.settings import model_type
from nvfp4_linear.checkpoint.shards import config_file
from nvfp4_linear.errors import NVFP4Error
from weight_tools.model.settings import describe_folder, model_dtype, quantization_settings
from weight_tools.model.smoothing import Smoothing
from weight_tools.storage.reader import Reader, read_config

_USE_THE_ORIGINAL = "Give the original model: bfloat16, float16, float32, FP8 or MXFP4."


class OriginalConfig:
    """Refuses what the small files give away, before any weights are downloaded."""

    def __init__(self, folder: Path, file: Path | None = None) -> None:
        self.json = read_config(file := file or config_file(folder))
        if (path := folder / "adapter_config.json").exists():
            raise NVFP4Error(
                f"{path} describes an adapter, which would be lost. Merge it into the weights, or "
                "quantize the base model alone."
            )
        try:
            self.description = describe_folder(folder, self.json)
        except NVFP4Error:
            raise _already_quantized(file, self.json, _USE_THE_ORIGINAL) from None
        if self.description.lists_nvfp4:
            remedy = "Serve it as it is, or change its format with `weight_tools convert`."
            raise _already_quantized(file, self.json, remedy)


class Original:
    def __init__(self, config: Mapping[str, Any], specs: Mapping[str, Spec]) -> None:
        self.config = config
        self.specs = {name: specs[name] for name in in_block_order(specs)}  # as floats
        self.encoded: dict[str, Layer] = {}  # those of `specs` that are stored in FP8 or MXFP4
        self.attention_scales: dict[str, str] = {}  # which stay true whatever the weights become
        self.smoothing = Smoothing()  # which `read` applies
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
        """Fold scales into their weights, and refuse tensors that are quantized in another way."""
        index = Index(config.json, config.description, stored)
        _refuse_other_methods(index)
        index.check()
        dtype = model_dtype(config.json) or torch.bfloat16
        attention_scales = (
            index.attention_scales
            | {  # a model in floats may have them too
                ours: name
                for name in index.plain
                for ours in attention_scale_names(name)
                if stored[name].numel == 1 or stored[name].shape[1:] == (1, 1)
            }
        )
        scale_names = set(attention_scales.values())
        specs = {name: stored[name] for name in index.plain if name not in scale_names}
        specs |= {
            n: Spec(dtype, spec.shape) for n, spec in specs.items() if spec.dtype in FP8_DTYPES
        }
        encoded = {}
        for layer in index.layers.values():
            name = layer.parts.weight.removesuffix("_packed").removesuffix("_blocks")
            *stack, rows, columns = layer.shape
            shape = (*stack, columns, rows) if _is_upright(config.json, layer) else layer.shape
            specs[name], encoded[name] = Spec(dtype, shape), layer
        model = cls(config.json, specs)
        model.encoded, model.attention_scales = encoded, attention_scales
        return model

    def include(self, layers: Iterable[str]) -> None:
        """Count these matrices, which are [out, in], among those that can be quantized."""
        self.views |= {f"{layer}.weight": View(f"{layer}.weight") for layer in layers}

    def has(self, name: str) -> bool:
        return name in self.views or name in self.specs

    def shape(self, name: str) -> tuple[int, ...]:
        view = self.views.get(name, View(name))
        return view.spec(self.specs[view.tensor]).shape

    def is_mxfp4(self, layer: str) -> bool:
        stored = self.encoded.get(self.views[f"{layer}.weight"].tensor)
        return stored is not None and stored.scheme == MXFP4

    def read(self, reader: Reader, name: str) -> Tensor:
        """A layer's weight or bias. What is encoded comes as float32, to be rounded only once."""
        view = self.views.get(name, View(name))
        values = view.cut(self.read_stored(reader, view.tensor, view.expert))
        return self.smoothing.apply(name, values)

    def read_stored(self, reader: Reader, name: str, expert: int | None) -> Tensor:
        """A tensor of `specs`, or one expert's share of it."""
        if (layer := self.encoded.get(name)) is None:
            return reader.read(name, expert)
        values = layer.dequantize(reader.read, expert)
        return values.T if _is_upright(self.config, layer) else values


def _is_upright(config: Mapping[str, Any], layer: Layer) -> bool:
    """Whether this is an MXFP4 stack, [out, in], of a model whose float stacks are transposed."""
    is_stack = layer.scheme == MXFP4 and len(layer.shape) == 3
    return is_stack and Layout.usual(model_type(config), layer.name, layer.shape[0]).transposed


def _refuse_other_methods(index: Index) -> None:
    """Unless it is in a damaged FP8 or MXFP4 layer, a tensor at fault is another method's."""
    nvfp4 = [name for name, x in index.layers.items() if x.scheme.storage == Storage.NVFP4]
    for key in [*nvfp4, *index.faults][:1]:
        tensors = {n: spec for n, spec in index.specs.items() if key in (n, part_of(n)[0])}
        weights = [spec for name, spec in tensors.items() if part_of(name)[1] == "weight"]
        is_fp8 = any(spec.dtype in FP8_DTYPES for spec in weights)
        if index.is_nvfp4 or not (is_fp8 or index.description.is_given):
            signs = (
                n for n, spec in tensors.items() if not (spec in weights and spec.is_wide_float)
            )
            if name := next(signs, None):
                raise NVFP4Error(
                    f"{name} ({tensors[name].dtype}) shows that the model is already quantized. "
                    + _USE_THE_ORIGINAL
                )


def _already_quantized(file: Path, config: Mapping[str, Any], remedy: str) -> NVFP4Error:
    settings = quantization_settings(file.parent, config)
    settings = settings if isinstance(settings, dict) else {}
    form = format_of(settings)
    found = form.name if form else settings.get("quant_method") or "by an unknown method"
    if form and (detail := settings.get("format") or settings.get("quant_algo")):
        found = f"{found}, {detail}"
    path = file.with_name(SETTINGS_FILE) if "quantization" in settings else file
    return NVFP4Error(f"{path} says that the model is already quantized ({found}). {remedy}")
