"""How a thread block of the Hopper kernel divides its work, and the tilings that are built."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

from nvfp4_linear.backends.cuda.tiling import WARP, WARPGROUP, ThreadCoord, Tiling
from nvfp4_linear.backends.hopper.layout import ATOM, ATOM_BYTES

PANEL_BYTES = 128  # X lies in shared memory as swizzled panels, with this much of each token
PANEL_MMAS = 4
EPILOGUE_STAGES = 2

_LANE_REGISTERS = 512  # what the warps on one of an SM's four schedulers share
_WORKING_REGISTERS = 80  # what a consumer can use beside its accumulators


@dataclass(frozen=True)
class HopperTiling(Tiling):
    """`block_m` is WGMMA's N. The consumer warpgroups are followed by one that loads."""

    row_groups: int  # consumer warpgroups that take 64 rows each
    k_panels: int  # of a K tile, that one warpgroup takes

    x_bytes: ClassVar[int] = 2  # of an activation
    producer_registers: ClassVar[int] = 40  # if they lend

    @property
    def consumers(self) -> int:
        return self.row_groups * self.k_groups * WARPGROUP

    @property
    def threads(self) -> int:
        return self.consumers + WARPGROUP

    @property
    def loaders(self) -> int:
        """The threads after the producer warp that load the epilogue's terms."""
        return WARP if self.rounds_tokens else WARPGROUP - WARP

    @property
    def block_n(self) -> int:
        return self.row_groups * ATOM

    @property
    def block_k(self) -> int:
        return self.stage_panels * PANEL_BYTES // self.x_bytes

    @property
    def stage_panels(self) -> int:
        return self.k_groups * self.k_panels

    @property
    def stage_atoms(self) -> int:
        """Of each strip of 64 rows."""
        return self.block_k // ATOM

    @property
    def k_atoms(self) -> int:
        """Of those, the ones that a warpgroup takes."""
        return self.stage_atoms // self.k_groups

    @property
    def batch(self) -> int:
        """WGMMAs issued together."""
        return self.k_panels * PANEL_MMAS // self.batches

    @property
    def batches(self) -> int:
        """Of a K tile. They alternate between two sets of registers, so their number is even."""
        return max(self.k_panels, 2)

    @property
    def early_atoms(self) -> int:
        """The most that a block asks L2 for before it can start. Wide tiles could not catch up."""
        return 64 if self.block_m <= 64 else 14

    @property
    def acc_registers(self) -> int:
        return self.acc_size

    @property
    def lends_registers(self) -> bool:
        """Whether the producers give the consumers some of theirs."""
        return self.acc_registers + _WORKING_REGISTERS > self._equal_registers

    @property
    def is_cramped(self) -> bool:
        """Whether the main loop has no register left for the epilogue's addresses."""
        return self.acc_registers >= 192

    @property
    def consumer_registers(self) -> int:
        spare = self._equal_registers - self.producer_registers
        return self._equal_registers + spare // (self.consumers // WARPGROUP) // 8 * 8

    @property
    def _equal_registers(self) -> int:
        return _LANE_REGISTERS // (self.threads // WARPGROUP) // 8 * 8

    def stage_bytes(self, tokens: int) -> int:
        weights = self.row_groups * self.stage_atoms * ATOM_BYTES
        return self.stage_panels * tokens * PANEL_BYTES + weights

    @property
    def shared_bytes(self) -> int:
        terms = EPILOGUE_STAGES * (self.block_m + 2 * self.block_n + 4) * 4
        epilogue = self.block_m * self.block_n * 2 + terms
        return self.stages * self.stage_bytes(self.block_m) + self.reduction_bytes + epilogue


@dataclass(frozen=True)
class FP8Tiling(HopperTiling):
    x_bytes = 1

    def __str__(self) -> str:
        return f"fp8_{super().__str__()}"

    @property
    def acc_registers(self) -> int:
        """With what has been promoted out of them."""
        return self.acc_size * 3 // 2

    @property
    def rounds_tokens(self) -> bool:
        return self.block_m > 128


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


# With the nanoseconds that each takes for an atom.
A16_TILINGS: dict[Tiling, float] = {
    HopperTiling(block_m=8, row_groups=1, k_groups=2, k_panels=4, stages=7): 53,
    HopperTiling(block_m=16, row_groups=1, k_groups=2, k_panels=4, stages=6): 61,
    HopperTiling(block_m=16, row_groups=3, k_groups=1, k_panels=2, stages=10): 74,
    HopperTiling(block_m=32, row_groups=1, k_groups=3, k_panels=2, stages=5): 83,
    HopperTiling(block_m=32, row_groups=2, k_groups=1, k_panels=4, stages=6): 80,
    HopperTiling(block_m=64, row_groups=1, k_groups=2, k_panels=2, stages=4): 125,
    HopperTiling(block_m=64, row_groups=2, k_groups=1, k_panels=2, stages=8): 102,
    HopperTiling(block_m=64, row_groups=4, k_groups=1, k_panels=2, stages=5): 91,
    HopperTiling(block_m=96, row_groups=1, k_groups=2, k_panels=1, stages=6): 154,
    HopperTiling(block_m=96, row_groups=2, k_groups=1, k_panels=2, stages=6): 119,
    HopperTiling(block_m=96, row_groups=3, k_groups=1, k_panels=2, stages=4): 115,
    HopperTiling(block_m=128, row_groups=1, k_groups=2, k_panels=1, stages=4): 196,
    HopperTiling(block_m=128, row_groups=2, k_groups=1, k_panels=2, stages=4): 144,
    HopperTiling(block_m=128, row_groups=3, k_groups=1, k_panels=1, stages=7): 143,
    HopperTiling(block_m=192, row_groups=2, k_groups=1, k_panels=1, stages=6): 219,
    HopperTiling(block_m=256, row_groups=2, k_groups=1, k_panels=1, stages=4): 293,
}
FP8_TILINGS: dict[Tiling, float] = {
    FP8Tiling(block_m=16, row_groups=1, k_groups=2, k_panels=2, stages=7): 55,
    FP8Tiling(block_m=16, row_groups=2, k_groups=2, k_panels=1, stages=8): 60,
    FP8Tiling(block_m=32, row_groups=1, k_groups=2, k_panels=2, stages=6): 58,
    FP8Tiling(block_m=32, row_groups=2, k_groups=1, k_panels=2, stages=7): 71,
    FP8Tiling(block_m=64, row_groups=1, k_groups=2, k_panels=1, stages=7): 74,
    FP8Tiling(block_m=64, row_groups=2, k_groups=2, k_panels=1, stages=5): 74,
    FP8Tiling(block_m=128, row_groups=1, k_groups=2, k_panels=1, stages=4): 122,
    FP8Tiling(block_m=128, row_groups=2, k_groups=1, k_panels=1, stages=7): 97,
    FP8Tiling(block_m=128, row_groups=3, k_groups=1, k_panels=1, stages=5): 93,
    FP8Tiling(block_m=192, row_groups=2, k_groups=1, k_panels=1, stages=5): 125,
    FP8Tiling(block_m=208, row_groups=2, k_groups=1, k_panels=1, stages=4): 136,
    FP8Tiling(block_m=256, row_groups=2, k_groups=1, k_panels=1, stages=3): 172,
}
