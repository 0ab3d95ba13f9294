"""How much larger a checkpoint may become."""

import re
from dataclasses import dataclass
from typing import Self

from nvfp4_linear.errors import NVFP4Error

_UNITS = {"kb": 1e3, "mb": 1e6, "gb": 1e9, "kib": 2**10, "mib": 2**20, "gib": 2**30}


@dataclass(frozen=True)
class Budget:
    amount: float
    unit: str  # "%", or a key of _UNITS

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(r"(\d{1,12}(?:\.\d+)?) ?(%|[kmg]i?b)", text.strip().lower())
        if not match:
            raise NVFP4Error(
                f"--keep-sensitive {text!r} is not a size. Say how much the weights may grow, "
                "such as 5% or 200MB."
            )
        return cls(float(match[1]), match[2])

    def extra_bytes(self, size: int) -> int:
        """For weights that take `size` bytes when every layer is quantized."""
        return int(self.amount * (size / 100 if self.unit == "%" else _UNITS[self.unit]))
