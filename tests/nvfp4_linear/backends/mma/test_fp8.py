"""FP8 with `mma.sync`, on a GPU. Hopper runs it too, with the instruction emulated."""

import torch

from nvfp4_linear.quantize import quantize
from tests.nvfp4_linear.backends.cuda.cases import FROM_ADA, MMA, REFERENCE, Case

pytestmark = FROM_ADA


def test_a_long_sum_of_one_sign_loses_nothing():
    """Left in Ada's accumulator, it would fall short by several percent."""
    x, matrix = torch.randn(2, 256, 28672, device="cuda").abs()
    case = Case((x / 64).half(), quantize(matrix, "rtn"), x.new_zeros(256).half(), "fp8")
    y, expected = case.through(MMA, batch_invariant=True), case.through(REFERENCE).float()
    assert (y - expected).norm() <= 2**-9 * expected.norm()
