"""`activations="fp8"` on Hopper: the operands, the long sums, and when it is used."""

import pytest
import torch

from nvfp4_linear import fp8
from nvfp4_linear.backends.cuda.cost import Chip
from nvfp4_linear.backends.cuda.launch import checked_kernels
from nvfp4_linear.backends.cuda.schedule import Plan, Problem, Schedule
from nvfp4_linear.backends.hopper import A16, FP8
from nvfp4_linear.backends.hopper.fp8 import rows_converted_first
from nvfp4_linear.backends.hopper.layout import ATOMS
from tests.nvfp4_linear.backends.cuda.cases import (
    DTYPES,
    HOPPER,
    REFERENCE,
    Case,
    awkward_tokens,
    random_weight,
)

H100 = Chip(132, 50 << 20)


def in_column_order(held):
    """Bytes [rows, K] as converter.py draws them, as floats [rows, blocks, 128]."""
    rows = len(held)
    ordered = held.cpu().view(rows, -1, 4, 4, 2, 2).permute(0, 1, 3, 4, 2, 5)
    return ordered.reshape(rows, -1, fp8.FP8_BLOCK).view(torch.float8_e4m3fn).float()


@pytest.mark.hopper
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rows, columns", [(8, 8), (200, 136), (1536, 4104)])
def test_the_operands_are_the_references(rows, columns, dtype):
    x, weight = awkward_tokens(columns, dtype), random_weight(rows, columns, "cpu")
    for block, scales in enumerate(weight.scales.split(8, dim=1)):  # so that every lift occurs
        for down, part in enumerate(scales.split(fp8.FP8_BLOCK)):
            part %= (11 * block + down) % 127 + 1
    convert = checked_kernels(FP8, 0, dtype).convert
    x8, x_scales, _, w8, w_scales, _ = convert(x.cuda(), ATOMS.pack(weight).cuda())

    tokens = fp8.FP8Matrix(in_column_order(x8[: len(x)]), x_scales.T[: len(x)].cpu()).dequantize(
        columns
    )
    expected = fp8.round_tokens(x).dequantize(columns)
    is_finite = x.isfinite().all(dim=1)
    assert torch.equal(tokens[is_finite], expected[is_finite])
    assert tokens[~is_finite].isnan().any(dim=1).all()

    held = w8.transpose(1, 2).reshape(-1, x8.shape[1])
    scales = w_scales.cpu().repeat_interleave(fp8.FP8_BLOCK, dim=0)
    matrix = fp8.FP8Matrix(in_column_order(held), scales).dequantize(columns)
    assert torch.equal(matrix[:rows], fp8.round_weight(weight).dequantize(columns))


@pytest.mark.hopper
@pytest.mark.parametrize(
    "tokens, rows, columns", [(2048, 9000, 1160), (4100, 2312, 72), (800, 30000, 520)]
)
def test_rows_that_the_multiply_converts_itself(tokens, rows, columns):
    """Scratch memory is reused at once, so a block that is read too soon is the last weight's."""
    down = -(-rows // fp8.FP8_BLOCK)
    assert rows_converted_first(tokens, down, Chip.of(0)) < down
    for _ in range(5):
        case = Case.exact(tokens, rows, columns, torch.bfloat16, "fp8")
        expected, plans = case.through(REFERENCE), FP8.costs.candidate_plans(case.problem, 132)
        plans.append(Plan(plans[0].tiling, Schedule(workers=3)))
        assert (case.by_plans(FP8, plans) == expected).all()


@pytest.mark.hopper
def test_a_long_sum_of_one_sign_is_as_close_as_a_short_one():
    """Left in WGMMA's accumulator, each product would be cut to the sum's 14 bits."""
    case = Case.rounding(256, 128, 16384, torch.float16, "fp8")
    case.weight.codes.bitwise_and_(0x77)
    case = case._replace(x=case.x.abs() / 64, bias=case.bias * 0)
    y, expected = case.through(HOPPER, batch_invariant=True), case.through(REFERENCE)
    assert (y.float() / expected.float() - 1).abs().max() <= 2**-9  # two last places of float16


@pytest.mark.parametrize("tokens, family", [(1, A16), (256, A16), (2048, FP8), (8192, FP8)])
def test_16_bits_are_used_where_they_are_faster(tokens, family):
    problem = Problem(tokens, 6144, 4096)
    assert HOPPER.choose_family(problem, H100, False, "fp8") is family
    assert HOPPER.choose_family(problem, H100, True, "fp8") is FP8
    assert HOPPER.choose_family(problem, H100, False, "auto") is A16
