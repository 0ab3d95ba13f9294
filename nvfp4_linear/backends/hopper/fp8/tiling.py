"""How the FP8 kernel divides its work."""

from dataclasses import dataclass

from nvfp4_linear.backends.cuda.tiling import WARPGROUP, Tiling
from nvfp4_linear.fp8 import FP8_BLOCK

PART = 64  # WGMMA's M: the tokens whose products are promoted together
GROUPS = 2  # consumer warpgroups, which take different tokens
PRODUCER_REGISTERS, CONSUMER_REGISTERS = 40, 232


@dataclass(frozen=True)
class FP8Tiling(Tiling):
    """A thread block takes one block of weights a step."""

    cluster: int  # blocks that take different rows, and share each load of X

    @property
    def blocks(self) -> int:
        return self.cluster

    @property
    def rows(self) -> int:
        return self.cluster * FP8_BLOCK

    @property
    def depth(self) -> int:
        return FP8_BLOCK

    @property
    def consumers(self) -> int:
        return GROUPS * WARPGROUP

    @property
    def threads(self) -> int:
        return self.consumers + WARPGROUP

    @property
    def token_unit(self) -> int:
        return self.tokens

    @property
    def group_tokens(self) -> int:
        return self.tokens // GROUPS

    @property
    def parts(self) -> int:
        """That a warpgroup takes in a step."""
        return self.group_tokens // PART

    @property
    def stage_bytes(self) -> int:
        return (self.tokens + FP8_BLOCK) * FP8_BLOCK + self.tokens * 4

    @property
    def shared_bytes(self) -> int:
        return self.stages * self.stage_bytes


# With the nanoseconds that each takes for 64 x 64 weights.
TILINGS: dict[Tiling, float] = {
    FP8Tiling(tokens=256, k_groups=1, stages=4, cluster=1): 155,
    FP8Tiling(tokens=256, k_groups=1, stages=4, cluster=2): 150,
}
