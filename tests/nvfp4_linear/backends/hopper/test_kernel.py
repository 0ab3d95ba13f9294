"""Every tiling under every kind of schedule, on the GPU."""

import pytest
import torch

from nvfp4_linear.backends.hopper.cost import TILINGS, Plan
from nvfp4_linear.backends.hopper.schedule import schedules, whole_tiles
from nvfp4_linear.format import pack_codes, unpack_codes
from nvfp4_linear.weight import NVFP4Weight
from tests.nvfp4_linear.backends.hopper.cases import DTYPES, REFERENCE, Case
from tests.nvfp4_linear.support import every_scale_with_every_code

pytestmark = [
    pytest.mark.hopper,
    pytest.mark.parametrize("tiling", TILINGS, ids=str),
    pytest.mark.parametrize("dtype", DTYPES, ids=str),
]


def plans(case, tiling, sm_counts=(5, 132)):
    """Pretending to have few SMs gives small cases several waves and every kind of piece."""
    return [Plan(tiling, s) for sms in sm_counts for s in schedules(case.problem, tiling, sms)]


def assert_exact(case, plans):
    is_right = (case.by_plans(plans) == case.through(REFERENCE)).flatten(1).all(dim=1).tolist()
    wrong = [plan.schedule for plan, right in zip(plans, is_right, strict=True) if not right]
    assert not wrong, case.problem


def test_each_kind_of_piece(tiling, dtype):
    """Small enough to run under compute-sanitizer, and deep enough to go round the ring."""
    columns = (tiling.stages + 3) * tiling.depth - 56
    case = Case.exact(tiling.tokens + 3, 3 * tiling.rows + 8, columns, dtype)
    assert_exact(case, plans(case, tiling, [6]))


def test_tokens_on_each_side_of_a_tile_boundary(tiling, dtype):
    for tokens in (1, *(n * tiling.tokens + offset for n in (1, 2) for offset in (-1, 0, 1))):
        case = Case.exact(tokens, 3 * tiling.rows + 8, 5 * tiling.depth + 72, dtype)
        assert_exact(case, plans(case, tiling))


def test_rows_and_columns_on_each_side_of_a_boundary(tiling, dtype):
    for rows in (8, tiling.rows - 8, tiling.rows, tiling.rows + 8):
        for columns in (8, tiling.depth - 8, tiling.depth, tiling.depth + 8):
            case = Case.exact(tiling.tokens, rows, columns, dtype)
            assert_exact(case, plans(case, tiling))


def test_many_bands_of_tokens_and_many_pieces_of_a_tile(tiling, dtype):
    for case in Case.exact(2500, 520, 1024, dtype), Case.exact(3, 64, 16384, dtype):
        assert_exact(case, plans(case, tiling, (37, 132)))


def test_every_scale_byte_with_every_code_in_every_column(tiling, dtype):
    weight = NVFP4Weight.from_stored(*every_scale_with_every_code()).to("cuda")
    x = torch.eye(64, dtype=dtype, device="cuda")
    for turn in range(16):
        rows = (torch.arange(128, device="cuda") + turn) % 127
        codes = pack_codes(unpack_codes(weight.codes).roll(turn, dims=1))
        turned = NVFP4Weight(codes[rows], weight.scales[rows], weight.global_scale, 64)
        case = Case(x, turned, x.new_zeros(128))
        [y] = case.by_plans([Plan(tiling, whole_tiles(case.problem, tiling, 132))])
        assert torch.equal(y.float(), turned.dequantize().T)


def test_a_repeat_gives_the_same_bits(tiling, dtype):
    case = Case.rounding(tiling.tokens + 5, 1000, 4096, dtype)
    first = case.by_plans(plans(case, tiling))
    assert all(torch.equal(case.by_plans(plans(case, tiling)), first) for _ in range(5))


def test_nan_stays_in_its_token_and_is_not_left_behind(tiling, dtype):
    """Rows of a stage that a short tile leaves unwritten still hold the last kernel's NaNs."""
    full = Case.exact(tiling.tokens, 264, 4096, dtype)
    full.x[1:] = torch.nan
    alone = full._replace(x=full.x[:1])
    for plan in plans(full, tiling, [132]):
        [y] = full.by_plans([plan])
        assert torch.equal(y[:1], alone.through(REFERENCE)) and y[1:].isnan().all()
        assert_exact(alone, [plan])
