"""The FP8 quantizer, in both of its orders of columns, on a GPU."""

import pytest

from nvfp4_linear.backends.cuda.selfcheck import checked_kernels
from tests.nvfp4_linear.backends.cuda.cases import DTYPES, FAMILIES, assert_rounds, awkward_tokens

FP8 = [pytest.param(FAMILIES[n][0], marks=FAMILIES[n][1], id=n) for n in ("fp8", "mma_fp8")]


@pytest.mark.parametrize("family", FP8)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("columns", [8, 136, 4104, 16384, 40008])
def test_tokens_are_rounded_as_the_reference_does(family, dtype, columns):
    every = awkward_tokens(columns, dtype)
    for x in every, every[495:506]:
        assert_rounds(checked_kernels(family, 0, dtype), x)
