"""One quantized layer: the names that its tensors go by, what they must be, and their values."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from nvfp4_linear.checkpoint.headers import Spec
from nvfp4_linear.checkpoint.scheme import (
    MX_TILE,
    MXFP4,
    MXFP8,
    W4A16,
    WHOLE,
    Scheme,
    Storage,
    Tile,
)
from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.format import BLOCK, decode_e2m1, padded_columns
from nvfp4_linear.weight import NVFP4Weight, row_spans

REMEDY = "Fetch or quantize the checkpoint again."
FP8_DTYPES = torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2
_E8M0 = torch.float8_e8m0fnu, torch.uint8  # a power of two, typed or as its exponent's byte
_USUAL_BLOCK = 128, 128
_RARER_TILES = (64, 64), (32, 32), (1, 128), (1, 64), MX_TILE  # if the config gives none
SLICE_ELEMENTS = 1 << 20

# How the name of each part may end. Every scale multiplies, `_inv` or not, but `_global_scale`.
_ENDINGS = {
    "weight": "weight weight_packed blocks",
    "scales": "weight_scale weight_scale_inv qscale_weight scale_weight scale scale_inv scales",
    "global_scale": "weight_scale_2 weight_global_scale scale_2 scale2",
    "input_scale": "input_scale input_scale_2 input_global_scale qscale_act scale_input "
    "activation_scale",
}
_PARTS = {ending: part for part, endings in _ENDINGS.items() for ending in endings.split()}
_NAME = re.compile(rf"(.+?)[._]({'|'.join(_PARTS)})")


class Read(Protocol):
    def __call__(self, name: str, index: int | None = None, /) -> Tensor:
        """The tensor `name`, or only `tensor[index]`."""


class Parts(NamedTuple):
    """The names of a layer's tensors."""

    weight: str
    scales: str | None = None  # an FP8 weight that was only cast has none
    global_scale: str | None = None  # only NVFP4 has one
    input_scale: str | None = None


@dataclass(frozen=True)
class Layer:
    """A layer whose tensors fit together. Their values are checked as they are read."""

    name: str
    scheme: Scheme
    shape: tuple[int, ...]  # [out, in], or in a model that is yet to be quantized, a stack
    parts: Parts
    shares_scales: bool = False  # among the matrices of a stack

    @property
    def is_packed(self) -> bool:
        """Whether it has the names of compressed-tensors."""
        return self.parts.weight.endswith("_packed")

    def nvfp4(self, read: Read) -> NVFP4Weight:
        codes, scales, global_scale = names = [str(name) for name in self.parts[:3]]
        stored = read(codes), read(scales), multiplier(read(global_scale), global_scale)
        weight = NVFP4Weight.from_stored(*stored, self.shape[1], names=names)
        weight.check_padding(f"{self.name}.")
        return weight

    def dequantize(self, read: Read, expert: int | None = None) -> Tensor:
        """The matrix as float32, or one of a stack's."""
        matrix = None
        for rows, values in self.slices(read, expert):
            matrix = values.new_empty(self.shape[-2:]) if matrix is None else matrix
            matrix[rows] = values
        return torch.empty(self.shape[-2:], dtype=torch.float32) if matrix is None else matrix

    def slices(self, read: Read, expert: int | None = None) -> Iterator[tuple[slice, Tensor]]:
        """The same, some rows at a time."""
        spans = row_spans(self.shape[-2], self.shape[-1], SLICE_ELEMENTS)
        if self.scheme.storage == Storage.NVFP4:
            weight = self.nvfp4(read)
            yield from ((rows, weight.rows(rows).dequantize()) for rows in spans)
            return
        stored, scales = read(self.parts.weight, expert), None
        if self.parts.scales is not None:
            its_own = None if self.shares_scales else expert
            scales = self.tile_scales(read(self.parts.scales, its_own))
        for rows in spans:
            if self.scheme.storage == Storage.MXFP4:
                values = decode_e2m1(stored[rows].view(torch.uint8).flatten(1))
            else:
                values = stored[rows].float()
            if scales is not None:
                down, across = (
                    torch.arange(size, device=scales.device) // min(side or size, size)
                    for size, side in zip(self.shape[-2:], self.scheme.tile, strict=True)
                )
                values *= scales[down[rows]].index_select(1, across)
            yield rows, values

    def tile_scales(self, stored: Tensor) -> Tensor:
        """An FP8 or MXFP4 matrix's stored scales, as one float32 for each tile."""
        scales = (stored.view(torch.float8_e8m0fnu) if stored.dtype in _E8M0 else stored).float()
        if (invalid := ~scales.isfinite() | (scales < 0)).any():
            raise NVFP4Error(
                f"{self.parts.scales} holds {scales[invalid][0].item()}; expected finite, "
                f"positive scales. {REMEDY}"
            )
        return scales.reshape(self.scheme.grid(self.shape[-2:]))


def part_of(tensor: str) -> tuple[str, str]:
    """The layer that a tensor would belong to, and its field of `Parts`."""
    match = _NAME.fullmatch(tensor)
    return (match[1], _PARTS[match[2]]) if match else (tensor, "weight")


def multiplier(stored: Tensor, name: str) -> Tensor:
    """A global or input scale as a float32 scalar that multiplies. Zeros may have a scale of 0."""
    if name.endswith("_global_scale"):
        return checked_scales(checked_scales(stored, name).reciprocal(), f"1 / {name}").reshape(())
    return checked_scales(stored, name, may_be_zero=True).reshape(())


def checked_scales(stored: Tensor, name: str, may_be_zero: bool = False) -> Tensor:
    """A few stored numbers, as float32."""
    for value in stored.flatten().tolist():
        if not (0 < value < math.inf or (may_be_zero and value == 0)):
            raise NVFP4Error(f"{name} is {value}; expected a finite, positive number. {REMEDY}")
    return stored.float()


def misfit(name: str, found: Spec | None, expected: object) -> NVFP4Error:
    return NVFP4Error(f"{name} is {found or 'missing'}; expected {expected}. {REMEDY}")


def recognize(
    name: str, parts: Parts, specs: Mapping[str, Spec], tiles: Sequence[Tile], columns: int | None
) -> Layer:
    """The layer that these tensors make, leaving its activations unchanged, or else a refusal.

    The config may suggest `tiles` for FP8, and may give the true `columns` of padded NVFP4.
    """
    weight, scales = specs.get(parts.weight), specs.get(parts.scales or "")
    if weight is None or not weight.is_narrow or len(weight.shape) < 2:
        other = next(filter(None, parts[1:]), None)
        matrix = "a matrix of 4-bit codes or of FP8"
        raise misfit(
            parts.weight,
            weight,
            f"{matrix}, to go with {other}" if other else f"floats, or {matrix}",
        )
    if weight.dtype in FP8_DTYPES and not parts.global_scale:
        if scales is None:
            return Layer(name, Scheme(Storage.FP8), weight.shape, parts)
        is_mx, is_grid = scales.dtype in _E8M0, len(scales.shape) >= len(weight.shape)
        usual = *[MX_TILE] * is_mx, *[_USUAL_BLOCK] * is_grid, (WHOLE, WHOLE), (1, WHOLE)
        tiles = [*tiles, *usual, *_RARER_TILES * (is_grid and not tiles)]
        schemes = [MXFP8 if t == MX_TILE and is_mx else Scheme(Storage.FP8, tile=t) for t in tiles]
        return _tiled(name, parts, weight.shape, scales, schemes)
    if scales and scales.dtype in _E8M0 and weight.is_bytes and not parts.global_scale:
        ends = 2 if parts.weight.endswith("blocks") else 1  # [..., blocks, 16 bytes]
        shape = *weight.shape[:-ends], 2 * math.prod(weight.shape[-ends:])
        return _tiled(name, parts, shape, scales, [MXFP4])
    return _nvfp4(name, parts, specs, columns)


def _tiled(
    name: str, parts: Parts, shape: tuple[int, ...], scales: Spec, schemes: list[Scheme]
) -> Layer:
    """With the first of `schemes` that gives the weight as many scales as it has."""
    if len(shape) not in (2, 3):
        raise NVFP4Error(f"{parts.weight} is quantized, but is no matrix. {REMEDY}")
    for scheme in schemes if scales.dtype.is_floating_point or scales.dtype in _E8M0 else []:
        grid = scheme.grid(shape)
        # Writers add or drop axes of size 1. With none added or dropped, their order counts.
        is_reshaped = len(scales.shape) != len(grid) and _squeezed(scales.shape) == _squeezed(grid)
        is_shared = scheme.tile == (WHOLE, WHOLE) and scales.numel == 1
        if scales.shape == grid or is_reshaped or is_shared:
            return Layer(name, scheme, shape, parts, scales.shape[:1] != shape[:1])
    grids = " or ".join(dict.fromkeys(str(list(scheme.grid(shape))) for scheme in schemes))
    raise misfit(str(parts.scales), scales, f"floats shaped {grids}, for a {list(shape)} weight")


def _nvfp4(name: str, parts: Parts, specs: Mapping[str, Spec], columns: int | None) -> Layer:
    codes = specs[parts.weight]
    if codes.dtype != torch.uint8 or len(codes.shape) != 2 or codes.shape[1] % (BLOCK // 2):
        raise misfit(parts.weight, codes, f"uint8 [N, K/2], with K a multiple of {BLOCK}")
    rows, stored_columns = codes.shape[0], 2 * codes.shape[1]
    as_bytes = Spec(torch.float8_e4m3fn, (rows, stored_columns // BLOCK))
    scales = specs.get(scales_name := parts.scales or f"{name}.weight_scale")
    is_scales = scales and scales.dtype in (as_bytes.dtype, torch.uint8, torch.uint32)
    if not (scales and is_scales and scales.shape[:-1] == (rows,)) or (
        scales.nbytes != as_bytes.nbytes
    ):
        expected = f"{as_bytes}, or those bytes as uint32, because {parts.weight} is {codes}"
        raise misfit(scales_name, scales, expected)
    ending = "weight_global_scale" if parts.weight.endswith("_packed") else "weight_scale_2"
    global_scale = specs.get(global_name := parts.global_scale or f"{name}.{ending}")
    if not global_scale or not global_scale.is_wide_float or global_scale.numel != 1:
        raise misfit(global_name, global_scale, "one float")
    if columns and not columns <= stored_columns <= padded_columns(columns):
        raise misfit(parts.weight, codes, f"the {columns} columns that in_features gives it")
    return Layer(name, W4A16, (rows, columns or stored_columns), parts)


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
