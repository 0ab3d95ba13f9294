"""How a layer is quantized, in terms that belong to no one format."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

WHOLE = 0  # as a side of a tile: every row, or every column


class Storage(StrEnum):
    NVFP4 = "NVFP4"
    FP8 = "FP8"
    UNQUANTIZED = "unquantized"


@dataclass(frozen=True)
class Scheme:
    storage: Storage
    # Static activations have a calibrated scale in the checkpoint; dynamic ones need none.
    activations: Literal["unchanged", "static", "dynamic"] = "unchanged"
    tile: tuple[int, int] = (WHOLE, WHOLE)  # the rows and columns that share an FP8 weight scale

    def __str__(self) -> str:
        if self.storage == Storage.UNQUANTIZED:
            return self.storage.value
        bits = 4 if self.storage == Storage.NVFP4 else 8
        return f"{self.storage} W{bits}A{16 if self.activations == 'unchanged' else bits}"


UNQUANTIZED = Scheme(Storage.UNQUANTIZED)
W4A16 = Scheme(Storage.NVFP4)
W4A4 = Scheme(Storage.NVFP4, "static")
