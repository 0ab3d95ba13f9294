"""How a layer is quantized, in terms that belong to no one format."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

WHOLE = 0  # as a side of a tile: every row, or every column
Tile = tuple[int, int]  # the rows and columns that share a scale
MX_TILE = 1, 32  # its scale is a power of two


class Storage(StrEnum):
    NVFP4 = "NVFP4"
    FP8 = "FP8"
    MXFP4 = "MXFP4"
    UNQUANTIZED = "unquantized"


@dataclass(frozen=True)
class Scheme:
    storage: Storage
    # Static activations have a calibrated scale in the checkpoint; dynamic ones need none.
    activations: Literal["unchanged", "static", "dynamic"] = "unchanged"
    tile: Tile = (WHOLE, WHOLE)  # of FP8 or MXFP4 weights

    def grid(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """How many tiles there are along each axis of a matrix, or of a stack of them."""
        sides = zip(shape[-2:], self.tile, strict=True)
        return *shape[:-2], *(1 if side == WHOLE else -(-size // side) for size, side in sides)

    def __str__(self) -> str:
        if self.storage in (Storage.UNQUANTIZED, Storage.MXFP4):
            return self.storage.value
        if self == MXFP8:
            return "MXFP8"
        bits = 4 if self.storage == Storage.NVFP4 else 8
        return f"{self.storage} W{bits}A{16 if self.activations == 'unchanged' else bits}"


UNQUANTIZED = Scheme(Storage.UNQUANTIZED)
W4A16 = Scheme(Storage.NVFP4)
W4A4 = Scheme(Storage.NVFP4, "static")
MXFP8 = Scheme(Storage.FP8, "dynamic", MX_TILE)
MXFP4 = Scheme(Storage.MXFP4, tile=MX_TILE)
