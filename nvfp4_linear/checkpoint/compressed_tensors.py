"""The format of compressed-tensors, which llm-compressor writes.

Its global and input scales divide where ours multiply, and its KV scales belong to the attention.
"""

import re
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from nvfp4_linear.checkpoint.base import Contents, Format, TensorNames, kv_cache_kind, producer
from nvfp4_linear.checkpoint.expressions import PREFIX, Expressions
from nvfp4_linear.checkpoint.names import spellings
from nvfp4_linear.checkpoint.policy import is_head_or_router
from nvfp4_linear.checkpoint.scheme import (
    MX_TILE,
    MXFP4,
    MXFP8,
    UNQUANTIZED,
    W4A4,
    W4A16,
    WHOLE,
    Scheme,
    Storage,
)
from nvfp4_linear.checkpoint.validation import IN_CONFIG, Section, located, unsupported, validated
from nvfp4_linear.format import BLOCK

_MIXED = "mixed-precision"
_MX = {"MXFP8": MXFP8, "MXFP4": MXFP4}
_PACKINGS: dict[str, tuple[str, ...]] = {  # the first is the one that we write
    Storage.NVFP4: ("nvfp4-pack-quantized",),
    Storage.FP8: ("float-quantized", "naive-quantized"),
    "MXFP8": ("mxfp8-quantized", "float-quantized", "naive-quantized"),
    "MXFP4": ("mxfp4-pack-quantized",),
}


class _Numbers(Section):
    """How a group's weights or activations are quantized."""

    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: Annotated[list[PositiveInt], Field(min_length=2, max_length=2)] | None = None
    dynamic: bool | Literal["local"] = False
    actorder: str | bool | None = None

    @property
    def kind(self) -> str:
        """A key of _PACKINGS, or a description of anything else."""
        if self.actorder in (True, "group", "dynamic"):
            return f"reordered {self.type}{self.num_bits}"
        if not self.symmetric:
            return f"asymmetric {self.type}{self.num_bits}"
        if self.type == "float" and self.num_bits in (4, 8) and self.group_size == MX_TILE[1]:
            return f"MXFP{self.num_bits}"
        if (self.type, self.num_bits) == ("float", 8):
            return Storage.FP8
        is_nvfp4 = (self.type, self.num_bits, self.group_size) == ("float", 4, BLOCK)
        if is_nvfp4 and self.strategy == "tensor_group" and self.dynamic is not True:
            return Storage.NVFP4
        return f"{self.type}{self.num_bits}, group size {self.group_size}"

    def tile(self, where: str) -> tuple[int, int]:
        if self.strategy == "block" and self.block_structure:
            return self.block_structure[0], self.block_structure[1]
        if self.strategy == "group" and self.group_size and self.group_size > 0:
            return 1, self.group_size
        if self.strategy not in (None, "tensor", "channel"):
            raise unsupported(f"{where}.strategy", self.strategy, "tensor, channel, group or block")
        return 1 if self.strategy == "channel" else WHOLE, WHOLE


class _Group(Section):
    targets: list[str]
    format: str | None = None
    weights: _Numbers | None = None
    input_activations: _Numbers | None = None
    output_activations: None = None

    def scheme(self, packing: str, where: str) -> Scheme:
        weights, inputs = self.weights, self.input_activations
        if weights is None:
            return UNQUANTIZED
        if (kind := weights.kind) not in _PACKINGS:
            raise unsupported(f"{where}.weights", kind, " or ".join(_PACKINGS))
        if (packing := self.format or packing) not in (_MIXED, *_PACKINGS[kind]):
            raise unsupported(f"{where}.format", packing, _PACKINGS[kind][0])
        if kind in _MX:
            return _MX[kind]
        if inputs and inputs.kind != kind:
            raise unsupported(f"{where}.input_activations", str(inputs.kind), f"{kind} or null")
        if (storage := Storage(kind)) == Storage.NVFP4:
            return W4A4 if inputs else W4A16
        tile = weights.tile(f"{where}.weights")
        if inputs is None:
            return Scheme(storage, "unchanged", tile)
        return Scheme(storage, "dynamic" if inputs.dynamic else "static", tile)


class _Settings(Section):
    config_groups: dict[str, _Group]
    format: str
    ignore: list[str] | None = None
    kv_cache_scheme: dict[str, Any] | None = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None


class CompressedTensors(Format):
    name = "compressed-tensors"
    names = TensorNames(
        "weight_packed", "weight_scale", "weight_global_scale", "input_global_scale"
    )
    scalar_shape = (1,)

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        settings = validated(_Settings, dict(config))
        if transforms := settings.transform_config:  # rotations that the engine must apply
            raise unsupported(f"{IN_CONFIG}.transform_config", transforms, "none")
        if (sparsity := (settings.sparsity_config or {}).get("format", "dense")) != "dense":
            raise unsupported(f"{IN_CONFIG}.sparsity_config.format", sparsity, "dense")
        targets: dict[str, Scheme] = {}
        for name, group in settings.config_groups.items():
            scheme = group.scheme(settings.format, f"{IN_CONFIG}.config_groups.{name}")
            targets |= dict.fromkeys(group.targets, scheme)
        self.schemes = frozenset(targets.values()) - {UNQUANTIZED}
        self.kv_cache = kv_cache_kind(settings.kv_cache_scheme)
        self._targets = targets
        self._targeted = _Patterns(targets, "config_groups")
        self._ignored = _Patterns(settings.ignore or [], "ignore")

    def scheme(self, layer: str) -> Scheme:
        target = None if self._ignored.match(layer) else self._targeted.match(layer)
        return UNQUANTIZED if target is None else self._targets[target]

    @classmethod
    def can_hold(cls, scheme: Scheme) -> bool:
        return scheme != MXFP4

    @classmethod
    def stored_scale(cls, scale: Tensor) -> Tensor:
        """A scale of 0 belongs to a matrix of zeros, which any divisor serves."""
        return torch.where(scale > 0, scale.reciprocal(), 1.0).reshape(cls.scalar_shape)

    @classmethod
    def stored_attention_name(cls, our_name: str) -> str:
        return re.sub(r"\.[kv]_proj(?=\.[kv]_scale$)", "", our_name)

    @classmethod
    def quantization_config(cls, contents: Contents) -> dict[str, Any]:
        groups = [
            _group(scheme) | {"targets": _with_nested_head(targets)}
            for scheme, targets in contents.targets().items()
        ]
        packings = {group["format"] for group in groups}
        kv_cache = contents.kv_cache_scheme
        return {
            "quant_method": cls.name,
            "producer": producer(),
            "format": packings.pop() if len(packings) == 1 else _MIXED,
            "quantization_status": "compressed",
            "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
            "ignore": [*contents.ignore, *_renamed_head(contents), *_renamed_ignore(contents)],
            "kv_cache_scheme": kv_cache and {"strategy": "tensor", "symmetric": True} | kv_cache,
        }


class _Patterns:
    """Exact names, then `re:` patterns in the config's order, then the class of every linear."""

    def __init__(self, patterns: Collection[str], key: str) -> None:
        self._all, self._where = frozenset(patterns), f"{IN_CONFIG}.{key}"
        with located(self._where):
            self._expressions = Expressions([p for p in patterns if p.startswith(PREFIX)])

    def match(self, layer: str) -> str | None:
        names = spellings(layer)
        with located(self._where):
            candidates = *names, self._expressions.match(*names), "Linear"
        return next((p for p in candidates if p in self._all), None)


def _with_nested_head(targets: list[str]) -> list[str]:
    """vLLM moves a multimodal model's head into its language model, but not this bare name."""
    return [*targets, "re:.*lm_head$"] if "lm_head" in targets else targets


def _renamed_head(contents: Contents) -> list[str]:
    """transformers calls an output head `lm_head`, whatever the files do, as in GPT-NeoX."""
    if "lm_head" in contents.ignore or any(map(is_head_or_router, contents.schemes)):
        return []
    return ["lm_head"]


def _renamed_ignore(contents: Contents) -> list[str]:
    """transformers renames a multimodal model's layers before it applies `ignore` to them."""
    quantized_parts = {part for layer in contents.schemes for part in layer.split(".")}
    towers, respelled = {}, []
    for layer in contents.ignore:
        roots = (part for part in layer.split(".")[:-1][:2] if not part.isdigit())
        if tower := next((part for part in roots if part not in quantized_parts), None):
            towers[tower] = rf"re:(.*\.)?{re.escape(tower)}\."
        else:
            respelled += [name for name in spellings(layer)[1:] if name != "lm_head"]
    return [*towers.values(), *respelled] if towers else []


def _group(scheme: Scheme) -> dict[str, Any]:
    common = {"type": "float", "symmetric": True, "dynamic": False}
    if scheme.storage == Storage.NVFP4:
        weights = common | {"num_bits": 4, "strategy": "tensor_group", "group_size": BLOCK}
        weights["scale_dtype"] = "torch.float8_e4m3fn"
        inputs = weights | {"dynamic": "local"}
    elif scheme == MXFP8:
        weights = common | {"num_bits": 8, "strategy": "group", "group_size": MX_TILE[1]}
        weights["scale_dtype"] = "torch.uint8"
        inputs = weights | {"dynamic": True}
    else:
        weights = inputs = common | {"num_bits": 8, "strategy": "tensor"}
        is_block = WHOLE not in scheme.tile
        if is_block:
            weights = weights | {"strategy": "block", "block_structure": list(scheme.tile)}
        elif scheme.tile[0] != WHOLE:
            weights = weights | {"strategy": "channel"}
        if scheme.activations == "dynamic":
            by_block = {"strategy": "group", "group_size": scheme.tile[1]}
            inputs = inputs | {"dynamic": True} | (by_block if is_block else {"strategy": "token"})
    return {
        "format": _PACKINGS["MXFP8" if scheme == MXFP8 else scheme.storage][0],
        "weights": weights,
        "input_activations": None if scheme.activations == "unchanged" else inputs,
    }
