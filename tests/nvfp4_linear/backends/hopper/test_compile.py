"""The kernels compile for sm_90a into the machine code that they were written for. Needs no GPU."""

import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch

from nvfp4_linear.backends.hopper import A16, FP8
from nvfp4_linear.backends.hopper.tiling import PANEL_MMAS
from tests.nvfp4_linear.backends.cuda.machine_code import compile_all, compile_tilings

SM_SHARED_BYTES = 228 << 10


@pytest.mark.parametrize("dtype, which", [(torch.bfloat16, "some"), (torch.float16, "widest")])
@pytest.mark.parametrize("family", [A16, FP8], ids=["a16", "fp8"])
def test_the_multiplies(family, dtype, which):
    for tiling, code in compile_tilings(family, "sm_90a", dtype, which).items():
        code.assert_sound("sm_90a")
        wgmma = rf"HGMMA\.64x{tiling.block_m}x16\.F32{'.BF16' * (dtype == torch.bfloat16)} "
        if family is FP8:
            wgmma = rf"QGMMA\.64x{tiling.block_m}x32\.F32\.E4M3\.E4M3 "
        assert code.count(wgmma) == code.count("GMMA") == tiling.k_panels * PANEL_MMAS
        assert code.count("gsb0, 0x0") == 1, "ptxas waits for each WGMMA before it issues the next"
        assert not code.count(r"BRA\.DIV"), "ptxas thinks that a warp's lanes may part ways"
        assert tiling.shared_bytes + code.used["SHARED"] <= SM_SHARED_BYTES
        assert code.offsets["x"] % 1024 == code.offsets["staging"] % 1024 == 0, "for the swizzle"
        if tiling.lends_registers:
            code.assert_can_lend(tiling, tiling.producer_registers, tiling.consumer_registers)


def test_the_quantizers():
    """float16's are compiled for Ada."""
    for code in compile_all(FP8.specs("sm_90a", torch.bfloat16)[len(FP8.costs.tilings) :]):
        code.assert_sound("sm_90a")


@pytest.mark.skipif(find_spec("flashinfer") is None, reason="needs FlashInfer")
@pytest.mark.parametrize("flashinfer_first", [True, False])
def test_flashinfer_finds_the_cuda_runtime_beside_our_kernels(flashinfer_first):
    """It searches the libraries that are loaded, and TileLang loads a stub of that one."""
    steps = [
        "from flashinfer.comm import cuda_ipc",
        "import tilelang, tvm_ffi; kernel = tvm_ffi.load_module(sys.argv[1])",
    ]
    code = ["import sys", *(steps if flashinfer_first else reversed(steps))]
    code += ["print(cuda_ipc.CudaRTLibrary().cudaGetErrorString(0), callable(kernel.main))"]
    [kernel] = compile_all(A16.specs("sm_90a", torch.bfloat16)[:1])
    command = [sys.executable, "-c", "\n".join(code), kernel.library]
    assert subprocess.check_output(command, text=True).endswith("no error True\n")
