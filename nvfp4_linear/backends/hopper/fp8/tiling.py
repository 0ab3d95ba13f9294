"""How the FP8 kernel divides its work."""

from dataclasses import dataclass
from typing import Any, Self

from nvfp4_linear.backends.cuda.tiling import WARP, WARPGROUP, ThreadCoord, Tiling
from nvfp4_linear.fp8 import FP8_BLOCK

PART = 64  # WGMMA's M: the tokens whose products are promoted together
PART_SUMS = PART * FP8_BLOCK // WARPGROUP  # a thread's
GROUPS = 2  # consumer warpgroups, which take different tokens
PRODUCER_REGISTERS, CONSUMER_REGISTERS = 56, 224


@dataclass(frozen=True)
class FP8Tiling(Tiling):
    """A thread block takes one block of weights a step."""

    @property
    def block_n(self) -> int:
        return FP8_BLOCK

    @property
    def block_k(self) -> int:
        return FP8_BLOCK

    @property
    def consumers(self) -> int:
        return GROUPS * WARPGROUP

    @property
    def threads(self) -> int:
        return self.consumers + WARPGROUP

    @property
    def token_unit(self) -> int:
        return self.block_m

    @property
    def band_tokens(self) -> int:
        return 2048

    @property
    def group_tokens(self) -> int:
        return self.block_m // GROUPS

    @property
    def parts(self) -> int:
        """That a warpgroup takes in a step."""
        return self.group_tokens // PART

    @property
    def stage_bytes(self) -> int:
        return (self.block_m + FP8_BLOCK) * FP8_BLOCK + self.block_m * 4

    @property
    def shared_bytes(self) -> int:
        staging_and_terms = (self.block_m * 2 + GROUPS * 8) * FP8_BLOCK
        return self.stages * self.stage_bytes + staging_and_terms


@dataclass(frozen=True)
class FP8Coord(ThreadCoord):
    group: Any
    thread: Any  # within its warpgroup
    token: Any  # its first, in the tile

    @classmethod
    def of(cls, tiling: FP8Tiling, warp: Any, thread: Any) -> Self:
        group, thread = warp >> 2, thread % WARPGROUP
        token = group * tiling.group_tokens + thread // WARP * 16 + thread % WARP // 4
        return cls(0, warp, thread % WARP, group, thread, token)


TILING = FP8Tiling(block_m=256, k_groups=1, stages=3)
ATOM_NANOSECONDS = 175  # for 64 x 64 weights
