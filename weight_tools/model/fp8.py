"""FP8 weights: value = weight x the scale of its tile."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from nvfp4_linear.checkpoint.scheme import WHOLE
from nvfp4_linear.errors import NVFP4Error
from weight_tools.storage.header import Spec
from weight_tools.storage.reader import Reader

FP8_DTYPES = torch.float8_e4m3fn, torch.float8_e5m2
Tile = tuple[int, int]


class Fp8Weight(NamedTuple):
    """A matrix, or a stack of experts' matrices."""

    name: str
    scale: str | None = None  # None for weights that were only cast
    tile: Tile = (WHOLE, WHOLE)

    def read(self, reader: Reader, expert: int | None = None) -> Tensor:
        """The values as float32."""
        values = reader.read(self.name, expert).float()
        if self.scale is None:
            return values
        scales = self.read_scales(reader)
        scales = scales if expert is None else scales[expert]
        for axis, side in zip((-2, -1), self.tile, strict=True):
            if side > 1:
                scales = scales.index_select(axis, torch.arange(values.shape[axis]) // side)
        return values.mul_(scales)

    def read_scales(self, reader: Reader) -> Tensor:
        """One float32 for each tile, checked."""
        assert self.scale is not None
        scales = reader.read(self.scale).float()
        if (invalid := ~scales.isfinite() | (scales < 0)).any():
            raise NVFP4Error(
                f"{self.scale} holds {scales[invalid][0].item()}; expected finite, positive "
                "scales. The checkpoint is damaged: fetch it again."
            )
        return scales.reshape(scale_grid(reader.specs[self.name].shape, self.tile))


def scale_grid(shape: tuple[int, ...], tile: Tile) -> tuple[int, ...]:
    """How many tiles there are along each axis."""
    sides = zip(shape[-2:], tile, strict=True)
    return *shape[:-2], *(1 if side == WHOLE else -(-size // side) for size, side in sides)


def fitting_tile(name: str, scale: Spec, weight: Spec, tiles: Iterable[Tile]) -> Tile:
    """The first of `tiles` that gives `weight` as many scales as it has."""
    grids = {tile: scale_grid(weight.shape, tile) for tile in tiles}
    for tile, grid in grids.items():
        # Writers add or drop axes of size 1. With none added or dropped, their order counts.
        is_reshaped = len(scale.shape) != len(grid) and _squeezed(scale.shape) == _squeezed(grid)
        if scale.dtype.is_floating_point and (scale.shape == grid or is_reshaped):
            return tile
    expected = " or ".join(str(list(grid)) for grid in grids.values())
    raise NVFP4Error(
        f"{name} is {scale}; expected floats shaped {expected}, for a weight that is {weight}. "
        "The config and the weights disagree: fetch them again."
    )


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
