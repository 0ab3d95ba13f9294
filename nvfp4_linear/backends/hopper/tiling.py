"""How a thread block of the Hopper kernel divides its work."""

from dataclasses import dataclass

from nvfp4_linear.backends.hopper.layout import BRICK, BRICK_WORDS

WARP = 32
WARPGROUP = 128
SLICES = 4  # WGMMAs to a brick


@dataclass(frozen=True)
class Tiling:
    """A block computes tiles of `tokens` x `rows`, a step of `depth` columns at a time."""

    tokens: int  # WGMMA's N
    row_groups: int  # consumer warpgroups that take different rows
    k_groups: int  # consumer warpgroups that take different columns of the same rows
    down: int  # bricks that one warpgroup takes in a step, down the matrix
    across: int  # and across it
    stages: int  # steps that shared memory holds
    batch: int = 4  # WGMMAs issued together, while the next are decoded
    blocks_per_sm: int = 1
    staged: bool = False
    trigger: int = 0
    evict: bool = False
    skew: int = 0

    @property
    def consumers(self) -> int:
        return self.row_groups * self.k_groups * WARPGROUP

    @property
    def row_bricks(self) -> int:
        return self.row_groups * self.down

    @property
    def step_bricks(self) -> int:
        return self.k_groups * self.across

    @property
    def rows(self) -> int:
        return self.row_bricks * BRICK

    @property
    def depth(self) -> int:
        return self.step_bricks * BRICK

    @property
    def sums(self) -> int:
        """Accumulators a thread."""
        return self.down * self.tokens // 2

    @property
    def slot_words(self) -> int:
        """What one warp passes to another block: its sums, then a cache line for the flag."""
        return (self.sums + 1) * WARP

    @property
    def registers(self) -> tuple[int, int] | None:
        """Registers for a consumer and for the producer, where equal shares would be too few."""
        groups = self.consumers // WARPGROUP
        if self.sums + 64 <= 512 // (groups + 1) // 8 * 8:
            return None
        return {2: (240, 24) if self.sums > 128 else (232, 40), 3: (160, 32), 4: (112, 32)}[groups]

    @property
    def threads(self) -> int:
        return self.consumers + (WARPGROUP if self.registers else WARP)

    @property
    def shared_bytes(self) -> int:
        stage = self.step_bricks * (self.tokens * BRICK * 2 + self.row_bricks * BRICK_WORDS * 4)
        tile = self.tokens * self.rows
        return self.stages * stage + (self.k_groups - 1) * tile * 4 + self.staged * tile * 2
