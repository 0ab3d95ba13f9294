"""Every kernel compiles into the machine code that it was written for. Needs no GPU."""

import functools
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from nvfp4_linear.backends.kernel_cache import build_kernels
from nvfp4_linear.backends.mi300 import compiler
from nvfp4_linear.backends.mi300.launch import kernel_specs
from nvfp4_linear.backends.mi300.tiling import QUANTIZER, QUANTIZER_THREADS, tilings_of
from nvfp4_linear.errors import CompileError
from tests.nvfp4_linear.backends.mi300.cases import DTYPES

LDS_BYTES = 64 << 10
SIMD_REGISTERS = 512

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@functools.cache
def build(arch, dtype):
    """clang's folder, and each code object. If a clang is named, as in CI, nothing is skipped."""
    is_required = compiler.CLANG_VARIABLE in os.environ
    try:
        llvm = Path(compiler.find_clang(arch)).resolve().parent
    except CompileError as error:
        if is_required:
            raise
        pytest.skip(str(error))
    if not is_required and not shutil.which("llvm-objdump", path=llvm):
        pytest.skip(f"needs llvm-objdump and llvm-readelf in {llvm}")
    specs = kernel_specs(arch, dtype, "auto" if arch == "gfx942" else "a16")
    return llvm, dict(zip(specs, build_kernels(list(specs.values())), strict=True))


def checked_listing(kernel, arch, dtype, threads):
    """The instructions of a code object that fits the chip."""
    llvm, code_objects = build(arch, dtype)
    code_object = code_objects[kernel]
    notes = subprocess.check_output([llvm / "llvm-readelf", "--notes", code_object], text=True)
    used = {name: int(value) for name, value in re.findall(r"\.(\w+): +(\d+)$", notes, re.M)}
    assert f"amdgcn-amd-amdhsa--{arch}" in notes
    assert (used["wavefront_size"], used["max_flat_workgroup_size"]) == (64, threads)
    assert used["vgpr_spill_count"] == used["sgpr_spill_count"] == 0
    assert used["private_segment_fixed_size"] == 0, "an array is in memory, not in registers"
    assert used["group_segment_fixed_size"] <= LDS_BYTES / 2, "two workgroups share the LDS"
    assert used["vgpr_count"] <= SIMD_REGISTERS / 2

    command = [llvm / "llvm-objdump", "--disassemble-all", "-j.text", "-j.rodata", code_object]
    listing = subprocess.check_output(command, text=True)
    assert "float_denorm_mode_16_64 3" in listing, "subnormal block scales would be flushed"
    assert "float_denorm_mode_32 3" in listing
    return listing


@every_dtype
@pytest.mark.parametrize(
    "arch, tiling",
    [("gfx942", t) for t in tilings_of("auto")] + [("gfx950", t) for t in tilings_of("a16")],
    ids=str,
)
def test_machine_code(arch, tiling, dtype):
    listing = checked_listing(str(tiling), arch, dtype, tiling.threads)
    kind = "16x16x16_bf16" if dtype == DTYPES[0] else "16x16x16_f16"
    kind, count = ("16x16x32_fp8_fp8", 4) if tiling.precision == "fp8" else (kind, 8)
    mfmas = re.findall(r"v_mfma_f32_(\w+)", listing)
    assert mfmas == [kind] * (tiling.token_frags * tiling.strips * count)
    assert "v_accvgpr" not in listing, "accumulators are copied between the two kinds of registers"

    before_mfmas = listing[: listing.index("v_mfma")]
    wide_loads = tiling.strips + tiling.loaded_frags * tiling.vectors
    assert before_mfmas.count("global_load_dwordx4") == 2 * wide_loads, "no K tile is loaded ahead"


@every_dtype
def test_the_quantizers_machine_code(dtype):
    listing = checked_listing(QUANTIZER, "gfx942", dtype, QUANTIZER_THREADS)
    assert listing.count("v_cvt_pk_fp8_f32") == 4
    assert listing.count("v_div_fixup_f32") == 2, "the scheme's two divisions are exact"
