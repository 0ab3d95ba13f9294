"""The tilings of the block-scaled kernel."""

from dataclasses import dataclass
from typing import Any

from nvfp4_linear.backends.cuda.tiling import WARPGROUP, Tiling
from nvfp4_linear.backends.mma.layout import ATOM_BYTES, STRIP
from nvfp4_linear.backends.mma.tiling import WarpTiling


@dataclass(frozen=True)
class FP4Tiling(WarpTiling):
    """Activations come in atoms as the weights do, a strip to two MMAs' tokens."""

    @property
    def has_producers(self) -> bool:
        return True

    @property
    def token_unit(self) -> int:
        return STRIP

    @property
    def band_tokens(self) -> int:
        return 2048

    def stage_bytes(self, tokens: Any) -> Any:
        return self.stage_atoms * (tokens + self.block_n) // STRIP * ATOM_BYTES


@dataclass(frozen=True)
class PingPongTiling(FP4Tiling):
    """Two warpgroups take work tiles in turn, and one multiplies while the other stores.

    `consumers` counts the threads of one, which has a whole tile to itself.
    """

    @property
    def threads(self) -> int:
        return 2 * self.consumers + WARPGROUP

    @property
    def consumer_registers(self) -> int:
        return 240  # with 232, its epilogue spills


# With the nanoseconds that each should take for 64 x 64 weights. These are not measured. They
# follow from an SM's 2048 FP4 products a clock at 2.4 GHz, and from 25 bytes a clock out of L2.
TILINGS: dict[Tiling, float] = {
    # block_m, k_groups, stages, token_warps, row_warps, strips, k_atoms
    FP4Tiling(16, 4, 7, 1, 2, 2, 1): 48,
    FP4Tiling(32, 1, 4, 1, 8, 1, 4): 48,
    FP4Tiling(64, 2, 4, 2, 2, 2, 2): 77,
    FP4Tiling(64, 1, 3, 2, 4, 2, 4): 58,
    FP4Tiling(128, 1, 5, 2, 4, 2, 2): 112,
    PingPongTiling(128, 1, 2, 2, 2, 4, 4): 107,
}
