"""How a thread block of the Hopper kernel divides its work."""

from dataclasses import astuple, dataclass
from typing import Any, Self

from nvfp4_linear.backends.hopper.layout import BRICK, BRICK_BYTES

WARP = 32
WARPGROUP = 128
SLICE = 16  # WGMMA's K
SLICES = BRICK // SLICE
ROW_ALIGNMENT = 8  # TMA wants the rows of X and Y 16 bytes apart

_LANE_REGISTERS = 512  # what the warps on one of an SM's four schedulers share
_WORKING_REGISTERS = 72  # what a consumer needs beside its sums


@dataclass(frozen=True)
class Tiling:
    """A block computes tiles of `tokens` x `rows`, a step of `depth` columns at a time."""

    tokens: int  # WGMMA's N
    row_groups: int  # consumer warpgroups that take a brick of rows each
    k_groups: int  # consumer warpgroups that take different columns of the same rows
    across: int  # bricks that one warpgroup takes in a step
    stages: int  # steps that shared memory holds

    def __str__(self) -> str:
        return "_".join(map(str, astuple(self)))

    @property
    def consumers(self) -> int:
        return self.row_groups * self.k_groups * WARPGROUP

    @property
    def step_bricks(self) -> int:
        return self.k_groups * self.across

    @property
    def rows(self) -> int:
        return self.row_groups * BRICK

    @property
    def depth(self) -> int:
        return self.step_bricks * BRICK

    @property
    def batch(self) -> int:
        """WGMMAs issued together. A step has an even number of batches, which alternate."""
        return SLICES if self.across % 2 == 0 else SLICES // 2

    @property
    def sums(self) -> int:
        """Accumulators a thread."""
        return self.tokens // 2

    @property
    def slot_shape(self) -> tuple[int, int]:
        """What a block sends to a tile's owner: for each warp its sums, then a line for a flag."""
        return self.row_groups * WARPGROUP // WARP, (self.sums + 1) * WARP

    @property
    def lends_registers(self) -> bool:
        """Whether the producer is a whole warpgroup, so that it can give consumers registers."""
        return self.sums + _WORKING_REGISTERS > self._equal_registers

    @property
    def producer_registers(self) -> int:
        return 40 if self.consumers == 2 * WARPGROUP else 32

    @property
    def consumer_registers(self) -> int:
        spare = self._equal_registers - self.producer_registers
        return self._equal_registers + spare // (self.consumers // WARPGROUP) // 8 * 8

    @property
    def _equal_registers(self) -> int:
        return _LANE_REGISTERS // (self.consumers // WARPGROUP + 1) // 8 * 8

    @property
    def threads(self) -> int:
        return self.consumers + (WARPGROUP if self.lends_registers else WARP)

    def stage_bytes(self, tokens: int) -> int:
        return self.step_bricks * (tokens * BRICK * 2 + self.row_groups * BRICK_BYTES)

    @property
    def shared_bytes(self) -> int:
        exchange_and_staging = self.tokens * self.rows * ((self.k_groups - 1) * 4 + 2)
        return self.stages * self.stage_bytes(self.tokens) + exchange_and_staging


@dataclass(frozen=True)
class Place:
    """Where a consumer thread stands in its block. The fields are TileLang expressions."""

    row_group: Any
    k_group: Any
    thread: Any  # within its warpgroup

    @classmethod
    def of(cls, tiling: Tiling, warp: Any, thread: Any) -> Self:
        group = warp >> 2
        if tiling.k_groups == 1:
            return cls(group, 0, thread % WARPGROUP)
        return cls(group % tiling.row_groups, group // tiling.row_groups, thread % WARPGROUP)

    @property
    def warp(self) -> Any:
        """Among the warps of its K group."""
        return self.row_group * (WARPGROUP // WARP) + self.thread // WARP

    @property
    def lane(self) -> Any:
        return self.thread % WARP

    @property
    def quad(self) -> Any:
        """The four threads of a quad hold the same two rows of a brick."""
        return self.thread // 4
