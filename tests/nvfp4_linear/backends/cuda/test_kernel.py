"""Every tiling of every family under every kind of schedule, on the GPU."""

import functools
import itertools

import pytest
import torch

from nvfp4_linear.backends.cuda.schedule import Plan, schedules, whole_tiles
from nvfp4_linear.backends.reference import rounded_weight
from nvfp4_linear.format import pack_codes, unpack_codes
from nvfp4_linear.weight import NVFP4Weight
from tests.nvfp4_linear.backends.cuda.cases import DTYPES, KERNELS, REFERENCE, Case
from tests.nvfp4_linear.support import every_scale_with_every_code

pytestmark = [
    pytest.mark.parametrize("family, tiling", KERNELS),
    pytest.mark.parametrize("dtype", DTYPES, ids=str),
]


@pytest.fixture
def exact(family, dtype):
    return functools.partial(Case.exact, dtype=dtype, activations=family.activations)


def plans(case, tiling, sm_counts=(5, 132)):
    """Pretending to have few SMs gives small cases several waves and every kind of split."""
    real = torch.cuda.get_device_properties().multi_processor_count
    counts = [min(count, real) for count in sm_counts]
    return [Plan(tiling, s) for sms in counts for s in schedules(case.problem, tiling, sms)]


def assert_exact(case, family, plans):
    outputs = case.by_plans(family, plans)
    is_right = (outputs == case.through(REFERENCE)).flatten(1).all(dim=1).tolist()
    wrong = [plan.schedule for plan, right in zip(plans, is_right, strict=True) if not right]
    assert not wrong, case.problem


def test_each_kind_of_split(family, tiling, exact):
    """Small enough to run under compute-sanitizer, and deep enough to go round the ring."""
    case = exact(
        tiling.block_m + 3, 3 * tiling.block_n + 8, (tiling.stages + 3) * tiling.block_k - 56
    )
    assert_exact(case, family, plans(case, tiling, [6]))


def test_a_gated_matrix_gives_its_rows_in_the_stored_order(family, tiling, exact):
    case = exact(tiling.block_m + 3, 3 * tiling.block_n + 16, 200)
    assert (case.by_plans(family, plans(case, tiling), gated=True) == case.through(REFERENCE)).all()


def test_tokens_on_each_side_of_a_tile_boundary(family, tiling, exact):
    for tokens in (1, *(n * tiling.block_m + offset for n in (1, 2) for offset in (-1, 0, 1))):
        case = exact(tokens, 3 * tiling.block_n + 8, 5 * tiling.block_k + 72)
        assert_exact(case, family, plans(case, tiling))


def test_rows_and_columns_on_each_side_of_a_boundary(family, tiling, exact):
    for rows in (8, tiling.block_n - 8, tiling.block_n, tiling.block_n + 8):
        for columns in (8, tiling.block_k - 8, tiling.block_k, tiling.block_k + 8):
            case = exact(tiling.block_m, rows, columns)
            assert_exact(case, family, plans(case, tiling))


def test_many_bands_of_tokens_and_many_splits_of_a_tile(family, tiling, exact):
    for case in exact(2500, 520, 1024), exact(3, 64, 16384):
        assert_exact(case, family, plans(case, tiling, (37, 132)))


def test_every_scale_byte_with_every_code_in_every_column(family, tiling, dtype):
    weight = NVFP4Weight.from_stored(*every_scale_with_every_code()).to("cuda")
    x = torch.eye(64, dtype=dtype, device="cuda") * (7 if family.activations == "fp8" else 1)
    # FP8 normalizes a row by its largest scale, so there one block has the largest of all.
    anchors = [[0], [3]] if family.activations == "fp8" else [[]]
    for turn, anchor in itertools.product(range(16), anchors):
        rows = (torch.arange(128, device="cuda") + turn) % 127
        codes = pack_codes(unpack_codes(weight.codes).roll(turn, dims=1))
        turned = NVFP4Weight(codes[rows], weight.scales[rows], weight.global_scale, 64)
        turned.scales[:, anchor] = 0x7E
        case = Case(x, turned, x.new_zeros(128))
        [y] = case.by_plans(family, [Plan(tiling, whole_tiles(case.problem, tiling, 32))])
        assert torch.equal(y, (x.float() @ rounded_weight(turned, family.activations).T).to(dtype))


def test_a_repeat_gives_the_same_bits(family, tiling, dtype):
    case = Case.rounding(tiling.block_m + 5, 1000, 4096, dtype)
    first = case.by_plans(family, plans(case, tiling))
    assert all(torch.equal(case.by_plans(family, plans(case, tiling)), first) for _ in range(5))


def test_nan_stays_in_its_token_and_is_not_left_behind(family, tiling, exact):
    """Rows of a stage that a short tile leaves unwritten still hold the last kernel's NaNs."""
    full = exact(tiling.block_m, 264, 4096)
    full.x[1:, 77] = torch.nan
    alone = full._replace(x=full.x[:1])
    for plan in plans(full, tiling, [132]):
        [y] = full.by_plans(family, [plan])
        assert torch.equal(y[:1], alone.through(REFERENCE)) and y[1:].isnan().all()
        assert_exact(alone, family, [plan])
