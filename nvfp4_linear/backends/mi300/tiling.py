"""How a workgroup of the MI300 kernels divides its work, and which tiling a product gets.

The sizes and thresholds follow from the chip's data sheet. None has been timed.
"""

from dataclasses import dataclass
from math import ceil

from nvfp4_linear.backends.mi300.layout import STRIP

ARCH = "gfx942"
WAVE = 64
MFMA_TOKENS = 16
QUAD = 4  # a lane's share of an MFMA's 16 x 16 accumulators: neighbouring rows of one token
VECTOR_WORDS = 4  # the widest load
VECTOR_COLUMNS = 8  # of 16-bit activations

QUANTIZER = "round_tokens"  # the name of the one kernel that has no tiling
QUANTIZER_THREADS = 256

# An MI300X reads a weight in the time that it takes to multiply it by about 70 16-bit tokens.
# Decoding takes some of that time, so "auto" leaves activations alone up to half as many.
MOST_16_BIT_TOKENS = 32


@dataclass(frozen=True)
class Tiling:
    """A workgroup computes a tile of `block_m` tokens by `block_n` rows, an atom at a time."""

    precision: str  # "a16" or "fp8"
    block_m: int
    strips: int  # that one wave takes
    waves: int
    splits_k: bool  # waves take different K tiles of the same rows, or else different rows

    def __str__(self) -> str:
        return f"{self.precision}_{self.block_m}x{self.block_n}"

    @property
    def block_n(self) -> int:
        return self.strips * STRIP * (1 if self.splits_k else self.waves)

    @property
    def threads(self) -> int:
        return self.waves * WAVE

    @property
    def token_frags(self) -> int:
        """Runs of 16 tokens, each of which is one MFMA's."""
        return self.block_m // MFMA_TOKENS

    @property
    def loaded_frags(self) -> int:
        """Those that one wave reads from global memory."""
        return self.token_frags if self.splits_k else self.token_frags // self.waves

    @property
    def vectors(self) -> int:
        """What holds a lane's 32 columns of a K tile, be they a token's or a decoded row's."""
        return 2 if self.precision == "fp8" else 4

    def tiles(self, tokens: int, rows: int) -> int:
        return ceil(tokens / self.block_m) * ceil(rows / self.block_n)


# Smallest first. A decoded weight serves `block_m` tokens, so small tiles spend most of their
# instructions on decoding. None takes over 32 KB of LDS, so two workgroups share a compute unit.
TILINGS = {
    # precision, block_m, strips, waves, splits_k
    "a16": (
        Tiling("a16", 16, 1, 8, True),
        Tiling("a16", 32, 2, 4, True),
        Tiling("a16", 64, 2, 4, True),
        Tiling("a16", 64, 2, 4, False),
    ),
    "fp8": (
        Tiling("fp8", 16, 1, 8, True),
        Tiling("fp8", 32, 2, 4, True),
        Tiling("fp8", 64, 4, 4, True),
        Tiling("fp8", 128, 2, 4, False),
    ),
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
    """The largest tiling that the tokens fill, unless it would leave too much of the chip idle."""
    tiny, small, medium, large = TILINGS[precision]
    if batch_invariant:  # tilings add in different orders
        return large
    if tokens <= small.block_m:
        return tiny if tokens <= tiny.block_m else small
    if 2 * tokens > large.block_m and 2 * large.tiles(tokens, rows) >= compute_units:
        return large
    return medium if 3 * medium.tiles(tokens, rows) >= compute_units else small
