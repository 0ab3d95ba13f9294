"""How a workgroup of the MI300 kernels divides its work, and which tiling a product gets.

The sizes and thresholds follow from the chip's data sheet. None has been timed.
"""

from dataclasses import dataclass
from typing import Any

from nvfp4_linear.backends.mi300.layout import BRICK_ROWS

ARCH = "gfx942"
WAVE = 64
MFMA_TOKENS = 16
FRAGMENT = 4  # a lane's share of an MFMA's 16 x 16 sums: neighbouring rows of one token
CHUNK_WORDS = 4  # the widest load
CHUNK_COLUMNS = 8  # of 16-bit activations

QUANTIZER = "round_tokens"  # the name of the one kernel that has no tiling
QUANTIZER_THREADS = 256

# An MI300X reads a weight in the time that it takes to multiply it by about 70 16-bit tokens.
# Decoding takes some of that time, so "auto" leaves activations alone up to half as many.
MOST_16_BIT_TOKENS = 32


@dataclass(frozen=True)
class Tiling:
    """A workgroup computes a tile of `tokens` x `rows`, in steps of one brick's columns."""

    precision: str  # "a16" or "fp8"
    tokens: int
    bricks: int  # that a wave takes in a step, one below the other
    waves: int
    splits_k: bool  # waves take different steps of the same rows, or else different rows

    def __str__(self) -> str:
        return f"{self.precision}_{self.tokens}x{self.rows}"

    @property
    def rows(self) -> int:
        return self.bricks * BRICK_ROWS * (1 if self.splits_k else self.waves)

    @property
    def threads(self) -> int:
        return self.waves * WAVE

    @property
    def groups(self) -> int:
        """Runs of 16 tokens, each of which is one MFMA's."""
        return self.tokens // MFMA_TOKENS

    @property
    def fetched_groups(self) -> int:
        """Those that one wave reads from global memory."""
        return self.groups if self.splits_k else self.groups // self.waves

    @property
    def chunks(self) -> int:
        """What holds a lane's 32 columns of a step, be they a token's or a decoded row's."""
        return 2 if self.precision == "fp8" else 4

    def tiles(self, tokens: Any, rows: Any) -> Any:
        """The workgroups of a product. Takes numbers or TileLang expressions."""
        return (tokens + self.tokens - 1) // self.tokens * ((rows + self.rows - 1) // self.rows)


# Narrowest first. The widest take 32 KB of LDS, so that two workgroups share a compute unit.
TILINGS = {
    precision: (
        Tiling(precision, tokens=16, bricks=1, waves=8, splits_k=True),
        Tiling(precision, tokens=32, bricks=2, waves=4, splits_k=True),
        Tiling(precision, tokens=widest, bricks=2, waves=4, splits_k=False),
    )
    for precision, widest in (("a16", 64), ("fp8", 128))
}


def tilings_of(activations: str) -> tuple[Tiling, ...]:
    """Those that a setting may use."""
    return TILINGS["a16"] + TILINGS["fp8"] if activations == "auto" else TILINGS[activations]


def choose_precision(activations: str, tokens: int, batch_invariant: bool) -> str:
    if activations != "auto":
        return activations
    return "a16" if tokens <= MOST_16_BIT_TOKENS and not batch_invariant else "fp8"


def choose_tiling(
    precision: str, tokens: int, rows: int, compute_units: int, batch_invariant: bool
) -> Tiling:
    """The widest tiling that the tokens fill, unless it would leave half the chip idle."""
    narrow, middle, wide = TILINGS[precision]
    if batch_invariant:  # tilings add in different orders
        return wide
    if tokens <= narrow.tokens:
        return narrow
    if tokens <= middle.tokens or 2 * wide.tiles(tokens, rows) < compute_units:
        return middle
    return wide
