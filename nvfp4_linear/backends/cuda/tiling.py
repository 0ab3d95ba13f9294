"""How a thread block divides its work, as far as all kernels agree. Each has its own subclass."""

from abc import ABC, abstractmethod
from dataclasses import astuple, dataclass
from typing import Any

WARP = 32
WARPGROUP = 128
ROW_ALIGNMENT = 8  # the rows of X and Y lie a multiple of 16 bytes apart


@dataclass(frozen=True)
class Tiling(ABC):
    """A block computes tiles of `block_m` tokens by `block_n` rows, `block_k` columns at a time."""

    block_m: int
    k_groups: int  # groups of consumers that take different columns of the same tile
    stages: int  # K tiles that shared memory holds

    def __str__(self) -> str:
        return "_".join(map(str, astuple(self)))

    @property
    @abstractmethod
    def block_n(self) -> int: ...

    @property
    @abstractmethod
    def block_k(self) -> int: ...

    @property
    @abstractmethod
    def consumers(self) -> int:
        """The threads of a block that multiply."""

    @property
    def token_unit(self) -> int:
        """A tile's first token is a multiple of this."""
        return 1

    @property
    def band_tokens(self) -> int:
        """Tiles are numbered token tile first, within bands of this many tokens.

        So a band's activations stay in L2 while the weights stream past, and tiles that run
        together read the same weights.
        """
        return 1024

    @property
    def band_tiles(self) -> int:
        return -(-self.band_tokens // self.block_m)

    @property
    def rounds_tokens(self) -> bool:
        """Whether it has warps that can round an FP8 X's last tokens while it multiplies."""
        return False

    @property
    def group_warps(self) -> int:
        """The warps of one K group."""
        return self.consumers // self.k_groups // WARP

    @property
    def acc_size(self) -> int:
        """Accumulators a thread."""
        return self.block_m * self.block_n // (self.group_warps * WARP)

    @property
    def flags_each_pair(self) -> bool:
        """Whether partial sums are few enough to travel two at a time, each pair with a flag."""
        return self.acc_size <= 16

    @property
    def partials_in_flight(self) -> int:
        """How many of a peer's partial sums a thread may load at once."""
        return self.acc_size

    @property
    def partials_shape(self) -> tuple[int, int]:
        """What a worker sends to a tile's owner: for each warp its accumulators and its flags."""
        words = 2 * self.acc_size if self.flags_each_pair else self.acc_size + 1
        return self.group_warps, words * WARP

    @property
    def reduction_bytes(self) -> int:
        """The shared memory through which K groups are reduced."""
        return (self.k_groups - 1) * self.block_m * self.block_n * 4


@dataclass(frozen=True)
class ThreadCoord:
    """Where a consumer thread stands in its block. The fields are TileLang expressions."""

    k_group: Any
    warp: Any  # among the warps of its K group
    lane: Any
