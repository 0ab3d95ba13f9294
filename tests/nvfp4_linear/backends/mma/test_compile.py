"""The `mma` kernels compile for each generation, within its shared memory. Needs no GPU."""

import os
import subprocess
import sys

import pytest
import torch

from nvfp4_linear.backends.cuda.experts import step_specs
from nvfp4_linear.backends.kernel_cache import CACHE_VARIABLE
from nvfp4_linear.backends.mma import A16
from nvfp4_linear.backends.mma.tiling import TILINGS
from tests.nvfp4_linear.backends.cuda.machine_code import compile_all

# The most that a block may have, from the CUDA programming guide's table of compute capabilities.
SHARED_KB = {"sm_80": 163, "sm_89": 99, "sm_100a": 227, "sm_120a": 99, "sm_121a": 99}
DTYPES = dict.fromkeys(SHARED_KB, torch.bfloat16) | {
    "sm_89": torch.float16,
    "sm_121a": torch.float16,
}


@pytest.mark.parametrize("arch", SHARED_KB)
def test_the_products(arch):
    for tiling, code in zip(TILINGS, compile_all(A16.specs(arch, DTYPES[arch])), strict=True):
        code.assert_sound(arch)
        mma = rf"HMMA\.16816\.F32{'.BF16' * (DTYPES[arch] == torch.bfloat16)} "
        assert code.count(mma) == 4 * tiling.k_atoms * tiling.strips * tiling.token_frags
        assert code.count(r"LDGSTS\S*\.128")
        assert code.shared_bytes(tiling) <= SHARED_KB[arch] << 10
        if tiling.lends_registers(arch):
            code.assert_can_lend(tiling, tiling.producer_registers, tiling.consumer_registers)


def test_compiling_prints_nothing(tmp_path):
    code = (
        "import torch; from nvfp4_linear.backends import kernel_cache, mma; "
        "kernel_cache.build_kernels(mma.A16.specs('sm_80', torch.bfloat16)[:1])"
    )
    environment = os.environ | {CACHE_VARIABLE: str(tmp_path)}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment) == b""
    assert list(tmp_path.glob("*/*.so"))


@pytest.mark.parametrize("arch", ["sm_80", "sm_121a"])
def test_the_kernels_around_experts(arch):
    for code in compile_all(step_specs(arch, DTYPES[arch])):
        code.assert_sound(arch)
