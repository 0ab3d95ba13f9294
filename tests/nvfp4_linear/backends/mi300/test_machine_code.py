"""The gfx942 code objects themselves, in an instruction emulator. It runs only when asked for."""

import os
from pathlib import Path

import pytest
import torch

from nvfp4_linear.backends.mi300 import launch
from nvfp4_linear.backends.mi300.tiling import tilings_of
from tests.nvfp4_linear.backends.mi300 import test_experts, test_kernel, test_quantizer
from tests.nvfp4_linear.backends.mi300.cases import (
    DTYPES,
    assert_is_product,
    multiply,
    random_weight,
)
from tests.nvfp4_linear.backends.mi300.emulator import Emulator

VARIABLE = "NVFP4_TL_TINYGRAD"
pytestmark = pytest.mark.skipif(
    VARIABLE not in os.environ, reason=f"set {VARIABLE} to a checkout of tinygrad"
)
every_tiling = pytest.mark.parametrize("tiling", tilings_of("auto"), ids=str)
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@pytest.fixture(scope="module", autouse=True)
def emulator():
    launch.kernels_for.cache_clear()  # it may hold the simulator's
    with pytest.MonkeyPatch.context() as patch:
        yield Emulator(Path(os.environ[VARIABLE]), patch)
    launch.kernels_for.cache_clear()


@every_tiling
@every_dtype
def test_a_product_with_tails(tiling, dtype):
    x = torch.randn(tiling.block_m + 3, 1160).to(dtype)
    x[x.abs() < 2**-10] = 0  # the emulator's MFMA flushes float16's subnormals
    weight, bias = random_weight(tiling.block_n + 6, 1160, True), torch.randn(tiling.block_n + 6)
    y = multiply(tiling, x, weight, bias.to(dtype))
    assert_is_product(y, x, weight, bias.to(dtype), tiling.precision)


@every_tiling
def test_every_scale_with_every_code(tiling):
    if tiling.precision == "fp8":
        test_kernel.test_fp8_rounds_every_scale_with_every_code_under_every_exponent(tiling)
    else:
        for dtype in DTYPES:
            test_kernel.test_16_bits_decode_every_scale_with_every_code_exactly(tiling, dtype)


@every_tiling
def test_routes(tiling):
    test_experts.test_every_tiling_multiplies_a_route_by_its_expert(tiling)


@every_dtype
def test_the_quantizer(dtype):
    sizes = torch.logspace(-12, 8, 9, base=2)[:, None]
    test_quantizer.assert_follows_the_scheme((torch.randn(9, 2200) ** 3 * sizes).to(dtype))
