"""The `mma` kernels compile for each generation, within its shared memory. Needs no GPU."""

import os
import subprocess
import sys

import pytest
import torch

from nvfp4_linear.backends import mma, sm120
from nvfp4_linear.backends.cuda.experts import step_specs
from nvfp4_linear.backends.kernel_cache import CACHE_VARIABLE
from tests.nvfp4_linear.backends.cuda.machine_code import (
    TESTS_EVERY_KERNEL,
    compile_all,
    compile_tilings,
)

# The most that a block may have, from the CUDA programming guide's table of compute capabilities.
SHARED_KB = {"sm_80": 163} | dict.fromkeys(["sm_100a", "sm_103a", "sm_110a"], 227)
SHARED_KB |= dict.fromkeys(["sm_86", "sm_89", "sm_120a", "sm_121a"], 99)
DTYPES = dict.fromkeys(SHARED_KB, torch.bfloat16) | {
    "sm_89": torch.float16,
    "sm_121a": torch.float16,
}
SLOW = pytest.mark.skipif(not TESTS_EVERY_KERNEL, reason="needs NVFP4_TL_EVERY_KERNEL=1")


def assert_fits(code, tiling, arch):
    code.assert_sound(arch)
    assert code.count(r"LDGSTS\S*\.128")
    assert code.count(r"LDS\.128") >= tiling.k_atoms * (
        tiling.strips + tiling.atom_steps * tiling.token_frags
    )
    one_buffer = code._replace(offsets={"memory": 0})  # for which TileLang prints no offset
    assert (code if code.offsets else one_buffer).shared_bytes(tiling) <= SHARED_KB[arch] << 10
    if tiling.lends_registers(arch):
        code.assert_can_lend(tiling, tiling.producer_registers, tiling.consumer_registers)


def atom_products(tiling):
    return tiling.k_atoms * tiling.strips * tiling.token_frags


@pytest.mark.parametrize(
    "arch, which",
    [
        ("sm_80", "some"),
        ("sm_89", "widest"),
        ("sm_100a", "widest"),
        ("sm_120a", "some"),
        ("sm_121a", "widest"),
        *(pytest.param(arch, "some", marks=SLOW) for arch in ("sm_86", "sm_103a", "sm_110a")),
    ],
)
def test_the_products_in_16_bits(arch, which):
    family = sm120.A16 if arch.startswith("sm_12") else mma.A16
    for tiling, code in compile_tilings(family, arch, DTYPES[arch], which).items():
        assert_fits(code, tiling, arch)
        instruction = rf"HMMA\.16816\.F32{'.BF16' * (DTYPES[arch] == torch.bfloat16)} "
        assert code.count(instruction) == 4 * atom_products(tiling)


@pytest.mark.parametrize("arch", ["sm_89", "sm_120a"])
def test_the_fp8_quantizers(arch):
    for code in compile_all(mma.FP8.specs(arch, DTYPES[arch])[len(mma.FP8.costs.tilings) :]):
        code.assert_sound(arch)


@pytest.mark.parametrize("arch, which", [("sm_89", "some"), ("sm_120a", "widest")])
def test_the_products_in_fp8(arch, which):
    for tiling, code in compile_tilings(mma.FP8, arch, DTYPES[arch], which).items():
        assert_fits(code, tiling, arch)
        assert code.count(r"QMMA\.16832\.F32\.E4M3\.E4M3") == 2 * atom_products(tiling)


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
