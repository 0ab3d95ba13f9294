"""The kernel that quantizes activations gives the reference's codes and scales, bit for bit."""

import pytest
import torch

from nvfp4_linear.backends.cuda.selfcheck import checked_kernels
from nvfp4_linear.backends.sm120 import FP4
from nvfp4_linear.backends.sm120.layout import TOKEN_ATOMS
from nvfp4_linear.quantize.tokens import quantize_tokens
from tests.nvfp4_linear.backends.cuda.cases import DTYPES, awkward_tokens
from tests.nvfp4_linear.backends.sm120.cases import tied_tokens

pytestmark = pytest.mark.nvidia(9, 12)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("columns", [8, 72, 2048, 4104])
def test_codes_and_scales(columns, dtype):
    assert_gives_the_reference(awkward_tokens(columns, dtype))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_tie_under_every_scale(dtype):
    assert_gives_the_reference(tied_tokens(dtype))


def assert_gives_the_reference(x):
    atoms, options = checked_kernels(FP4, 0, x.dtype).operand(x.cuda())
    token_scales = options["TokenScale"]
    codes, scales = TOKEN_ATOMS.unpack(atoms.cpu(), len(x))
    for expected in quantize_tokens(x), quantize_tokens(x.cuda()).to("cpu"):
        assert torch.equal(codes, expected.codes) and torch.equal(scales, expected.scales)
        exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
        torch.testing.assert_close(token_scales.cpu(), expected.global_scale, **exactly)
