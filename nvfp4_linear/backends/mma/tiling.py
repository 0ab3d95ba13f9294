"""How a thread block divides a tile between warps that each issue their own MMAs."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

from nvfp4_linear.backends.chips import capability
from nvfp4_linear.backends.cuda.tiling import WARP, WARPGROUP, ThreadCoord, Tiling
from nvfp4_linear.backends.mma.layout import ATOM, ATOM_BYTES, STRIP

MMA_TOKENS = 8  # an MMA's tokens
_REDUCTION_BYTES = 16 << 10  # the most shared memory that adding up K groups may take


@dataclass(frozen=True)
class WarpTiling(Tiling):
    """The consumer warps are followed by a warpgroup of producers, if there is room for one."""

    token_warps: int
    row_warps: int
    strips: int  # that one warp takes
    k_atoms: int  # atoms of each strip that one warp takes of a K tile

    x_bytes: ClassVar[int] = 2  # of an activation

    @property
    def consumers(self) -> int:
        return self.token_warps * self.row_warps * self.k_groups * WARP

    @property
    def has_producers(self) -> bool:
        """With them a thread has 168 registers, and before Hopper it cannot borrow more."""
        return self.acc_size <= 64

    @property
    def threads(self) -> int:
        return self.consumers + self.has_producers * WARPGROUP

    @property
    def loaders(self) -> int:
        """The threads that fill a stage."""
        return WARPGROUP if self.has_producers else self.consumers

    @property
    def atom_steps(self) -> int:
        """In a step, a quad's four lanes read 16 bytes each of a token."""
        return ATOM * self.x_bytes // 64

    @property
    def token_frags(self) -> int:
        """That one warp takes."""
        return self.block_m // self.token_warps // MMA_TOKENS

    @property
    def is_large(self) -> bool:
        return self.acc_size >= 64

    @property
    def partials_in_flight(self) -> int:
        """Consumers that also load have registers to spare for only a strip's."""
        return self.acc_size if self.has_producers else self.acc_size // self.strips

    def lends_registers(self, arch: str) -> bool:
        """Whether producers give consumers some of the 168 that each thread starts with."""
        return self.is_large and self.has_producers and capability(arch) >= (9, 0)

    @property
    def consumer_registers(self) -> int:
        return 216

    @property
    def producer_registers(self) -> int:
        return 168 - 2 * (self.consumer_registers - 168)

    @property
    def stage_atoms(self) -> int:
        return self.k_groups * self.k_atoms

    @property
    def block_n(self) -> int:
        return self.row_warps * self.strips * STRIP

    @property
    def block_k(self) -> int:
        return self.stage_atoms * ATOM

    def stage_bytes(self, tokens: Any) -> Any:
        return self.stage_atoms * (
            tokens * ATOM * self.x_bytes + self.block_n // STRIP * ATOM_BYTES
        )

    @property
    def reduction_rounds(self) -> int:
        return max(1, super().reduction_bytes // _REDUCTION_BYTES)

    @property
    def reduction_bytes(self) -> int:
        return super().reduction_bytes // self.reduction_rounds

    @property
    def shared_bytes(self) -> int:
        return self.stages * self.stage_bytes(self.block_m) + self.reduction_bytes


@dataclass(frozen=True)
class FP8Tiling(WarpTiling):
    x_bytes = 1

    def __str__(self) -> str:
        return f"fp8_{super().__str__()}"


@dataclass(frozen=True)
class WarpCoord(ThreadCoord):
    """The warp's share of a K tile begins at these."""

    frag: Any
    strip: Any
    atom: Any

    @classmethod
    def of(cls, tiling: WarpTiling, thread: Any) -> Self:
        k_group, warp = 0, thread // WARP
        if tiling.k_groups > 1:
            k_group, warp = warp // tiling.group_warps, warp % tiling.group_warps
        frag = warp % tiling.token_warps * tiling.token_frags
        strip = warp // tiling.token_warps * tiling.strips
        return cls(k_group, warp, thread % WARP, frag, strip, k_group * tiling.k_atoms)


def acc_offset(tiling: WarpTiling, strip: Any, frag: Any) -> Any:
    """Where one MMA's four accumulators begin. 2r + j is of row 2g + r and token 2t + j."""
    return (strip * tiling.token_frags + frag) * 4


# With the nanoseconds that each takes for 64 x 64 weights on an H100. All fit in the 99 KB of
# shared memory that the smallest of these GPUs has.
A16_TILINGS: dict[Tiling, float] = {
    # block_m, k_groups, stages, token_warps, row_warps, strips, k_atoms
    WarpTiling(8, 4, 3, 1, 2, 2, 2): 50,
    WarpTiling(16, 4, 4, 1, 2, 2, 1): 72,
    WarpTiling(16, 2, 3, 1, 4, 2, 2): 71,
    WarpTiling(32, 2, 4, 1, 4, 2, 1): 111,
    WarpTiling(32, 1, 3, 1, 8, 2, 2): 100,
    WarpTiling(64, 2, 3, 1, 4, 2, 1): 170,
    WarpTiling(64, 1, 5, 1, 8, 2, 1): 157,
    WarpTiling(128, 1, 3, 1, 8, 2, 1): 276,
}
# These follow from instruction counts, and from Ada's 16 clocks for an MMA at 2.5 GHz. Hopper only
# emulates the instruction, so its timings would mislead.
FP8_TILINGS: dict[Tiling, float] = {
    FP8Tiling(16, 4, 3, 1, 2, 2, 2): 45,
    FP8Tiling(32, 2, 3, 1, 4, 2, 2): 64,
    FP8Tiling(64, 2, 4, 1, 4, 2, 1): 112,
    FP8Tiling(64, 1, 7, 1, 8, 2, 1): 110,
}
