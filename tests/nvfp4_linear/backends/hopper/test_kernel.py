"""Every tiling under every kind of schedule, on the GPU."""

import pytest
import torch

from nvfp4_linear.backends.hopper.cost import TILINGS, Plan
from nvfp4_linear.backends.hopper.schedule import schedules, whole_tiles
from nvfp4_linear.weight import NVFP4Weight
from tests.nvfp4_linear.backends.hopper.cases import DTYPES, REFERENCE, Case
from tests.nvfp4_linear.support import every_scale_with_every_code, same_bits

pytestmark = [
    pytest.mark.hopper,
    pytest.mark.parametrize("tiling", TILINGS, ids=str),
    pytest.mark.parametrize("dtype", DTYPES, ids=str),
]


def plans(case, tiling, sm_counts=(5, 132)):
    """Pretending to have few SMs gives small cases several waves and every kind of piece."""
    return [Plan(tiling, s) for sms in sm_counts for s in schedules(case.problem, tiling, sms)]


def test_tokens_on_each_side_of_a_tile_boundary(tiling, dtype):
    for tokens in (1, *(n * tiling.tokens + offset for n in (1, 2) for offset in (-1, 0, 1))):
        case = Case.exact(tokens, 3 * tiling.rows + 8, 5 * tiling.depth + 72, dtype)
        expected = case.through(REFERENCE)
        for plan in plans(case, tiling):
            assert torch.equal(case.by_plan(plan), expected), (tokens, plan)


def test_rows_and_columns_on_each_side_of_a_boundary(tiling, dtype):
    for rows in (8, tiling.rows - 8, tiling.rows, tiling.rows + 8):
        for columns in (8, tiling.depth - 8, tiling.depth, tiling.depth + 8):
            case = Case.exact(tiling.tokens, rows, columns, dtype)
            expected = case.through(REFERENCE)
            for plan in plans(case, tiling):
                assert torch.equal(case.by_plan(plan), expected), (rows, columns, plan)


def test_many_bands_of_tokens_and_many_pieces_of_a_tile(tiling, dtype):
    for case in Case.exact(2500, 520, 1024, dtype), Case.exact(3, 64, 16384, dtype):
        expected = case.through(REFERENCE)
        for plan in plans(case, tiling, (37, 132)):
            assert torch.equal(case.by_plan(plan), expected), plan


def test_every_scale_byte_with_every_code_in_every_column(tiling, dtype):
    weight = NVFP4Weight.from_stored(*every_scale_with_every_code()).to("cuda")
    x = torch.eye(64, dtype=dtype, device="cuda")
    rows = torch.arange(128, device="cuda") % 127
    for turn in range(16):  # so that each code meets each position in a word
        nibbles = torch.stack([weight.codes & 15, weight.codes >> 4], -1).flatten(1).roll(turn, 1)
        codes = nibbles[:, 0::2] | nibbles[:, 1::2] << 4
        turned = NVFP4Weight(codes[rows], weight.scales[rows], weight.global_scale, 64)
        case = Case(x, turned, x.new_zeros(128))
        y = case.by_plan(Plan(tiling, whole_tiles(case.problem, tiling, 132)))
        assert torch.equal(y.float(), turned.dequantize().T)
        rows = rows.roll(1)


def test_a_repeat_gives_the_same_bits(tiling, dtype):
    case = Case.rounding(tiling.tokens + 5, 1000, 4096, dtype)
    for plan in plans(case, tiling):
        first = case.by_plan(plan)
        assert all(same_bits(case.by_plan(plan), first) for _ in range(3)), plan


def test_nan_stays_in_its_token_and_is_not_left_behind(tiling, dtype):
    """Rows of a stage that a short tile leaves unwritten still hold the last kernel's NaNs."""
    full = Case.exact(tiling.tokens, 264, 4096, dtype)
    full.x[1:] = torch.nan
    alone = full._replace(x=full.x[:1])
    expected = alone.through(REFERENCE)
    for plan in plans(full, tiling):
        y = full.by_plan(plan)
        assert torch.equal(y[:1], expected) and y[1:].isnan().all()
        assert torch.equal(alone.by_plan(plan), expected)
