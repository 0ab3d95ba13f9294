"""What a config says of a checkpoint, and what each format must say to be written."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from typing import Any, ClassVar, NamedTuple

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from nvfp4_linear.checkpoint.headers import Spec
from nvfp4_linear.checkpoint.layer import Layer
from nvfp4_linear.checkpoint.names import is_head
from nvfp4_linear.checkpoint.scheme import MXFP8, UNQUANTIZED, W4A16, WHOLE, Scheme, Storage, Tile
from nvfp4_linear.checkpoint.validation import Section, validated
from nvfp4_linear.format import BLOCK
from nvfp4_linear.weight import STORED_NAMES, NVFP4Weight

PACKAGE = "nvfp4-tl"
FP8_KV_CACHE = {"dynamic": False, "num_bits": 8, "type": "float"}  # a kv_cache_scheme

FP8_BY_HEAD = "FP8 by attn_head"  # as a `Description.kv_cache`


class TensorNames(NamedTuple):
    """The tensors of an NVFP4 layer."""

    codes: str
    scales: str
    global_scale: str
    input_scale: str


OUR_NAMES = TensorNames(*STORED_NAMES, "input_scale")


@dataclass(frozen=True)
class Contents:
    """What a new checkpoint holds: all that a format needs to write its config."""

    schemes: Mapping[str, Scheme]  # of each quantized layer
    in_features: Mapping[str, int]  # likewise
    ignore: Sequence[str]
    has_kv_scales: bool = False
    activations: str | None = None  # our own default setting
    kv_by_head: bool = False

    @property
    def kv_cache_scheme(self) -> dict[str, Any] | None:
        by_head = {"strategy": "attn_head"} if self.kv_by_head else {}
        return FP8_KV_CACHE | by_head if self.has_kv_scales else None

    def targets(self) -> dict[Scheme, list[str]]:
        """The `targets` of a config group for each scheme: its layers, or else every linear."""
        layers: dict[Scheme, list[str]] = {}
        for layer, scheme in self.schemes.items():
            layers.setdefault(scheme, []).append(layer)
        heads = list(filter(is_head, self.schemes))  # in vLLM, a head is no Linear
        return layers if len(layers) > 1 else {scheme: ["Linear", *heads] for scheme in layers}


class _Blocks(Section):
    weight_block_size: list[PositiveInt] | None = Field(None, min_length=2, max_length=2)


class Description:
    """What a `quantization_config` says. FP8's and MXFP4's own list no layers, nor does None."""

    schemes: frozenset[Scheme] = frozenset()  # all that it gives to any layer
    kv_cache: str | None = None  # "FP8" for one scale each for K and V, or its word for another

    def __init__(self, config: Mapping[str, Any] | None = None) -> None:
        self.is_given = config is not None
        self._block = validated(_Blocks, dict(config or {})).weight_block_size

    def tiles_of(self, layer: str) -> list[Tile]:
        """Those that this layer may have if it is FP8, the likeliest first."""
        schemes = self.scheme(layer), *sorted(self.schemes, key=lambda scheme: scheme.tile)
        stated = [scheme.tile for scheme in schemes if scheme.storage == Storage.FP8]
        return [*stated, (self._block[0], self._block[1])] if self._block else stated

    @property
    def lists_nvfp4(self) -> bool:
        return any(scheme.storage == Storage.NVFP4 for scheme in self.schemes)

    def scheme(self, layer: str) -> Scheme:
        """How it says that the linear of this name is stored, ignore rules included."""
        return UNQUANTIZED

    def may_quantize_inputs(self, layer: str) -> bool:
        """Whether an NVFP4 layer's input scale is meant to be used."""
        return self.scheme(layer) != W4A16

    def in_features(self, layer: str) -> int | None:
        """The true K of a layer that is stored with more columns."""
        return None

    def named_layers(self) -> frozenset[str]:
        """Layers that the config gives by their exact names in the files."""
        return frozenset()

    def allows(self, layer: Layer) -> bool:
        """Whether a checkpoint with this config may hold the layer."""
        return True


class Format(Description, ABC):
    """A class describes a format that we write; an instance, one checkpoint's config in it."""

    name: ClassVar[str]
    names: ClassVar[TensorNames] = OUR_NAMES
    scalar_shape: ClassVar[tuple[int, ...]] = ()

    @classmethod
    @abstractmethod
    def can_hold(cls, scheme: Scheme) -> bool: ...

    @classmethod
    @abstractmethod
    def quantization_config(cls, contents: Contents) -> dict[str, Any]: ...

    @classmethod
    def other_files(cls, contents: Contents) -> dict[str, dict[str, Any]]:
        """JSON files that go beside config.json, by name."""
        return {}

    @classmethod
    def stored_scale(cls, scale: Tensor) -> Tensor:
        """An NVFP4 layer's global or input scale, from one that multiplies."""
        return scale

    @classmethod
    def stored_attention_name(cls, our_name: str) -> str:
        """The name of an attention's scale, from ours."""
        return our_name

    @classmethod
    def stored_weight(cls, weight: NVFP4Weight) -> dict[str, Tensor]:
        """The tensors of an NVFP4 layer whose K is a multiple of 16, by their names within it."""
        blocks = weight.in_features // BLOCK
        return {
            cls.names.codes: weight.codes[:, : blocks * BLOCK // 2],
            cls.names.scales: weight.scales[:, :blocks].view(torch.float8_e4m3fn),
            cls.names.global_scale: cls.stored_scale(weight.global_scale),
        }

    @classmethod
    def fp8_scale_shape(cls, scheme: Scheme, grid: tuple[int, ...]) -> tuple[int, ...]:
        """The stored shape of an FP8 layer's scales, given the tiles down and across it."""
        return cls.scalar_shape if scheme.tile == (WHOLE, WHOLE) else grid

    @classmethod
    def input_scale_name(cls, scheme: Scheme) -> str:
        return cls.names.input_scale if scheme.storage == Storage.NVFP4 else OUR_NAMES.input_scale

    @classmethod
    def layer_specs(cls, layer: str, scheme: Scheme, shape: tuple[int, ...]) -> dict[str, Spec]:
        """The tensors of a quantized layer, all but its input scale."""
        if scheme.storage == Storage.NVFP4:
            empty = cls.stored_weight(NVFP4Weight.zeros(0, shape[1], "cpu"))  # no rows cost nothing
            specs = {
                name: Spec(tensor.dtype, (shape[0], tensor.shape[1]))
                if tensor.ndim == 2
                else Spec.of(tensor)
                for name, tensor in empty.items()
            }
        else:
            dtype = torch.uint8 if scheme == MXFP8 else torch.float32
            scales = Spec(dtype, cls.fp8_scale_shape(scheme, scheme.grid(shape)))
            specs = {"weight": Spec(torch.float8_e4m3fn, shape), "weight_scale": scales}
        return {f"{layer}.{name}": spec for name, spec in specs.items()}

    @classmethod
    def stored_tile_scales(cls, scheme: Scheme, scales: Tensor) -> Tensor:
        """An FP8 layer's `weight_scale`, from a float32 for each tile."""
        if scheme == MXFP8:
            return scales.to(torch.float8_e8m0fnu).view(torch.uint8)
        return scales.reshape(cls.fp8_scale_shape(scheme, tuple(scales.shape)))


def producer() -> dict[str, str]:
    """This package, as an export names it."""
    try:
        return {"name": PACKAGE, "version": metadata.version(PACKAGE)}
    except metadata.PackageNotFoundError:
        return {"name": PACKAGE}


def kv_cache_kind(scheme: Mapping[str, Any] | str | None) -> str | None:
    """`Description.kv_cache`, from a kv_cache_scheme."""
    if not scheme:
        return None
    if isinstance(scheme, str):
        return scheme.upper()
    kind = f"{'INT' if scheme.get('type') == 'int' else 'FP'}{scheme.get('num_bits')}"
    kind = kind if scheme.get("symmetric", True) else f"asymmetric {kind}"
    strategy = scheme.get("strategy") or "tensor"
    return kind if strategy == "tensor" else f"{kind} by {strategy}"
