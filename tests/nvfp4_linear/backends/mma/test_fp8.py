"""FP8 with `mma.sync`, on a GPU. Hopper runs it too, with the instruction emulated."""

import pytest
import torch

from nvfp4_linear.backends.cuda.selfcheck import checked_kernels
from nvfp4_linear.backends.mma import FP8
from nvfp4_linear.quantize import quantize
from tests.nvfp4_linear.backends.cuda.cases import (
    DTYPES,
    FROM_ADA,
    MMA,
    REFERENCE,
    Case,
    awkward_tokens,
)
from tests.nvfp4_linear.backends.mma.cases import assert_rounded

pytestmark = FROM_ADA


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("columns", [8, 136, 4104, 40008])
def test_tokens_are_rounded_as_the_reference_does(columns, dtype):
    x = awkward_tokens(columns, dtype)
    x8, options = checked_kernels(FP8, 0, dtype).operand(x.cuda())
    assert_rounded(x, x8.cpu(), options["TokenScale"].cpu())


def test_a_long_sum_of_one_sign_loses_nothing():
    """Left in Ada's accumulator, it would fall short by several percent."""
    x, matrix = torch.randn(2, 256, 28672, device="cuda").abs()
    case = Case((x / 64).half(), quantize(matrix, "rtn"), x.new_zeros(256).half(), "fp8")
    y, expected = case.through(MMA, batch_invariant=True), case.through(REFERENCE).float()
    assert (y - expected).norm() <= 2**-9 * expected.norm()
