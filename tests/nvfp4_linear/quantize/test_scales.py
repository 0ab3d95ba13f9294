import torch
from hypothesis import given
from hypothesis import strategies as st

from nvfp4_linear.quantize.scales import plain_scales, searched_scales
from tests.nvfp4_linear.support import CODE_VALUES, scale_value

STEPS = torch.tensor([scale_value(byte) for byte in range(127)], dtype=torch.float64)
GRID = torch.tensor(CODE_VALUES[:8], dtype=torch.float64)
# The search compares float32 sums of 16 squares, so it cannot tell closer errors apart.
SUM_ROUNDING = 20 * torch.finfo(torch.float32).eps


def block_errors(magnitudes, scale_bytes):
    levels = STEPS[scale_bytes.long()][..., None, None] * GRID
    return (magnitudes[..., None] - levels).square().amin(dim=-1).sum(dim=-1)


@given(seed=st.integers(0, 999), tails=st.floats(0.2, 4), size=st.floats(-12, 11))
def test_search_is_never_worse_than_plain_rounding_in_any_block(seed, tails, size):
    magnitudes = torch.rand(256, 16, generator=torch.Generator().manual_seed(seed)) ** tails
    magnitudes *= 2**size
    searched = block_errors(magnitudes, searched_scales(magnitudes))
    plain = block_errors(magnitudes, plain_scales(magnitudes))
    assert (searched <= plain * (1 + SUM_ROUNDING)).all()


def test_search_is_within_a_thousandth_of_trying_every_scale():
    magnitudes = torch.randn(512, 16).abs() * 100
    best = block_errors(magnitudes[:, None], torch.arange(1, 127)).amin(dim=1)
    assert block_errors(magnitudes, searched_scales(magnitudes)).sum() <= best.sum() * 1.001


def test_scales_are_valid_and_never_zero_at_both_ends_of_the_range():
    magnitudes = torch.tensor([[0.0], [1e-30], [6 * 448], [1e30]]).expand(-1, 16)
    for choose in (plain_scales, searched_scales):
        assert choose(magnitudes).tolist() == [1, 1, 0x7E, 0x7E]
