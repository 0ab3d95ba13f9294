"""How a thread block of the Hopper kernel divides its work, and the tilings that are built."""

from dataclasses import dataclass
from typing import Any, Self

from nvfp4_linear.backends.cuda.tiling import WARP, WARPGROUP, ThreadCoord, Tiling
from nvfp4_linear.backends.hopper.layout import ATOM, ATOM_BYTES

SLICE = 16  # WGMMA's K
SLICES = ATOM // SLICE

_LANE_REGISTERS = 512  # what the warps on one of an SM's four schedulers share
_WORKING_REGISTERS = 72  # what a consumer needs beside its sums


@dataclass(frozen=True)
class HopperTiling(Tiling):
    """`tokens` is WGMMA's N, and a K group is a whole number of warpgroups."""

    row_groups: int  # consumer warpgroups that take an atom of rows each
    k_atoms: int  # atoms that one warpgroup takes in a step

    @property
    def consumers(self) -> int:
        return self.row_groups * self.k_groups * WARPGROUP

    @property
    def stage_atoms(self) -> int:
        return self.k_groups * self.k_atoms

    @property
    def block_n(self) -> int:
        return self.row_groups * ATOM

    @property
    def block_k(self) -> int:
        return self.stage_atoms * ATOM

    @property
    def batch(self) -> int:
        """WGMMAs issued together. A step has an even number of batches, which alternate."""
        return SLICES if self.k_atoms % 2 == 0 else SLICES // 2

    @property
    def lends_registers(self) -> bool:
        """Whether the producer is a whole warpgroup, so that it can give consumers registers."""
        return self.acc_size + _WORKING_REGISTERS > self._equal_registers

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
        return self.stage_atoms * (tokens * ATOM * 2 + self.row_groups * ATOM_BYTES)

    @property
    def shared_bytes(self) -> int:
        staging = self.block_m * self.block_n * 2
        return self.stages * self.stage_bytes(self.block_m) + self.reduction_bytes + staging


@dataclass(frozen=True)
class HopperCoord(ThreadCoord):
    row_group: Any
    thread: Any  # within its warpgroup

    @classmethod
    def of(cls, tiling: HopperTiling, warp: Any, thread: Any) -> Self:
        group, thread = warp >> 2, thread % WARPGROUP
        k_group, row_group = 0, group
        if tiling.k_groups > 1:
            k_group, row_group = group // tiling.row_groups, group % tiling.row_groups
        group_warp = row_group * (WARPGROUP // WARP) + thread // WARP
        return cls(k_group, group_warp, thread % WARP, row_group, thread)

    @property
    def quad(self) -> Any:
        """The four threads of a quad hold the same two rows of an atom."""
        return self.thread // 4


# With the nanoseconds that each takes for an atom.
TILINGS: dict[Tiling, float] = {
    HopperTiling(block_m=8, row_groups=1, k_groups=2, k_atoms=4, stages=7): 78,
    HopperTiling(block_m=16, row_groups=1, k_groups=2, k_atoms=4, stages=6): 80,
    HopperTiling(block_m=32, row_groups=1, k_groups=3, k_atoms=2, stages=5): 87,
    HopperTiling(block_m=32, row_groups=2, k_groups=1, k_atoms=4, stages=6): 87,
    HopperTiling(block_m=64, row_groups=1, k_groups=2, k_atoms=2, stages=4): 111,
    HopperTiling(block_m=64, row_groups=2, k_groups=1, k_atoms=2, stages=8): 105,
    HopperTiling(block_m=64, row_groups=4, k_groups=1, k_atoms=2, stages=5): 92,
    HopperTiling(block_m=96, row_groups=1, k_groups=2, k_atoms=1, stages=6): 149,
    HopperTiling(block_m=96, row_groups=2, k_groups=1, k_atoms=2, stages=6): 121,
    HopperTiling(block_m=96, row_groups=3, k_groups=1, k_atoms=2, stages=4): 113,
    HopperTiling(block_m=128, row_groups=1, k_groups=2, k_atoms=1, stages=4): 188,
    HopperTiling(block_m=128, row_groups=2, k_groups=1, k_atoms=2, stages=4): 143,
    HopperTiling(block_m=128, row_groups=3, k_groups=1, k_atoms=2, stages=3): 140,
    HopperTiling(block_m=192, row_groups=2, k_groups=1, k_atoms=1, stages=6): 207,
    HopperTiling(block_m=256, row_groups=2, k_groups=1, k_atoms=1, stages=4): 275,
}
