"""What each format must say about itself, and the tensor handling that follows from it."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from nvfp4_linear.checkpoint.scheme import WHOLE, Scheme
from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.format import BLOCK
from nvfp4_linear.weight import STORED_NAMES, NVFP4Weight, describe

FP8_KV_CACHE = {"dynamic": False, "num_bits": 8, "type": "float"}  # a kv_cache_scheme

_KV_SCALE = re.compile(r"(?P<attention>.+?)(?P<projection>\.\w+_proj)?\.(?P<kind>[kv])_scale")


class TensorNames(NamedTuple):
    """The tensors of an NVFP4 layer."""

    codes: str
    scales: str
    global_scale: str
    input_scale: str


OUR_NAMES = TensorNames(*STORED_NAMES, "input_scale")
# An FP8 layer is the same in every format that has one. Both of its scales multiply.
FP8_WEIGHT, FP8_SCALE, FP8_INPUT_SCALE = "weight", "weight_scale", "input_scale"


@dataclass(frozen=True)
class Contents:
    """What a new checkpoint holds: all that a format needs to write its config."""

    schemes: Mapping[str, Scheme]  # of each quantized layer
    in_features: Mapping[str, int]  # likewise
    ignore: Sequence[str]
    has_kv_scales: bool = False
    activations: str | None = None  # our own default setting

    def targets(self) -> dict[Scheme, list[str]]:
        """The `targets` of a config group for each scheme: its layers, or else every linear."""
        layers: dict[Scheme, list[str]] = {}
        for layer, scheme in self.schemes.items():
            layers.setdefault(scheme, []).append(layer)
        return layers if len(layers) > 1 else {scheme: ["Linear"] for scheme in layers}


class Format(ABC):
    """A class describes a format; an instance, one checkpoint's config in that format."""

    name: ClassVar[str]
    names: ClassVar[TensorNames] = OUR_NAMES
    scalar_shape: ClassVar[tuple[int, ...]] = ()
    scales_dtype: ClassVar[torch.dtype] = torch.float8_e4m3fn  # of an NVFP4 layer's block scales

    schemes: frozenset[Scheme]  # all that the config gives to any layer
    kv_cache: str | None  # "FP8" for one scale each for K and V, or the config's word for another

    @abstractmethod
    def __init__(self, config: Mapping[str, Any]) -> None:
        """Parse a `quantization_config`."""

    @abstractmethod
    def scheme(self, layer: str) -> Scheme:
        """How the linear of this name in the files is stored, ignore rules included."""

    def in_features(self, layer: str) -> int | None:
        """The true K of a layer that is stored with more columns."""
        return None

    def named_layers(self) -> frozenset[str]:
        """Layers that the config gives by their exact names in the files."""
        return frozenset()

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
    def stored_columns(cls, in_features: int) -> int:
        """The columns that are stored for an NVFP4 row of `in_features`."""
        return -(-in_features // BLOCK) * BLOCK

    @classmethod
    def our_scale(cls, stored: Tensor, name: str) -> Tensor:
        """An NVFP4 layer's stored global or input scale, as a float32 scalar that multiplies."""
        return checked_scale(stored, name, may_be_zero=True)

    @classmethod
    def stored_scale(cls, scale: Tensor) -> Tensor:
        """The inverse of `our_scale`."""
        return scale

    @classmethod
    def stored_kv_name(cls, our_name: str) -> str:
        """The inverse of `our_kv_name`."""
        return our_name

    def read_weight(self, layer: str, read: Callable[[str], Tensor]) -> NVFP4Weight:
        """An NVFP4 layer, checked. `read` gives a tensor by its full name."""
        codes, scales, global_scale, _ = (f"{layer}.{name}" for name in self.names)
        stored = read(codes), read(scales), self.our_scale(read(global_scale), global_scale)
        return NVFP4Weight.from_stored(
            *stored, self.in_features(layer), f"{layer}.", self.names[:3]
        )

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
    def fp8_scale_shape(cls, scheme: Scheme, grid: tuple[int, int]) -> tuple[int, ...]:
        """The stored shape of an FP8 layer's scales, given the tiles down and across it."""
        return cls.scalar_shape if scheme.tile == (WHOLE, WHOLE) else grid


def our_kv_name(tensor: str) -> str | None:
    """Our name for any format's KV-cache scale, whose value is as ours; None for other tensors."""
    if not (match := _KV_SCALE.fullmatch(tensor)):
        return None
    attention, projection, kind = match.groups()
    return tensor if projection else f"{attention}.{kind}_proj.{kind}_scale"


def kv_cache_kind(scheme: Mapping[str, Any] | str | None) -> str | None:
    """`Format.kv_cache`, from a kv_cache_scheme."""
    if not scheme:
        return None
    if isinstance(scheme, str):
        return scheme.upper()
    kind = f"{'INT' if scheme.get('type') == 'int' else 'FP'}{scheme.get('num_bits')}"
    strategy = scheme.get("strategy") or "tensor"
    return kind if strategy == "tensor" else f"{kind} by {strategy}"


def checked_scale(stored: Tensor, name: str, may_be_zero: bool = False) -> Tensor:
    """A stored number as a float32 scalar."""
    remedy = "Fetch or quantize the checkpoint again."
    if stored.numel() != 1 or not stored.is_floating_point():
        raise NVFP4Error(f"{name} is {describe(stored)}; expected one float. {remedy}")
    scale = stored.float().reshape(())
    if not (0 < float(scale) < math.inf or (may_be_zero and scale == 0)):
        raise NVFP4Error(f"{name} is {float(scale)}; expected a finite, positive number. {remedy}")
    return scale
