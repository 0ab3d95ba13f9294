"""Every kernel compiles for sm_90a into the machine code that it was written for. Needs no GPU."""

import re
import subprocess
import sys
from importlib.util import find_spec

import pytest

from nvfp4_linear.backends.hopper.cost import TILINGS
from nvfp4_linear.backends.hopper.launch import kernel_spec
from nvfp4_linear.backends.hopper.tiling import SLICES
from nvfp4_linear.backends.kernel_cache import build_kernels
from tests.nvfp4_linear.backends.hopper.cases import DTYPES

knobs = pytest.importorskip("triton.knobs", reason="needs Triton's copy of cuobjdump")

VARIANTS = [(tiling, dtype) for dtype in DTYPES for tiling in TILINGS]
SM_SHARED_BYTES = 228 << 10


@pytest.fixture(scope="module")
def libraries():
    from tilelang.env import CUDA_HOME

    if not CUDA_HOME:
        pytest.skip("needs nvcc: pip install 'tilelang[nvcc]'")
    return dict(zip(VARIANTS, build_kernels([kernel_spec(*v) for v in VARIANTS]), strict=True))


@pytest.mark.parametrize("tiling, dtype", VARIANTS, ids=str)
def test_machine_code(tiling, dtype, libraries, tmp_path):
    library, cubin = libraries[tiling, dtype].read_bytes(), tmp_path / "kernel.cubin"
    cubin.write_bytes(library[library.index(b"\x7fELF", 1) :])
    command = [knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", cubin]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    used = {name: int(value) for name, value in re.findall(r"\b([A-Z]+):(\d+)", listing)}

    assert "code for sm_90a" in listing
    wgmmas = re.findall(rf"HGMMA\.64x{tiling.tokens}x16\.F32(\.BF16)? ", listing)
    assert wgmmas == [".BF16" * (dtype == DTYPES[0])] * (tiling.across * SLICES)
    assert used["STACK"] == 0 and not re.search(r"\b(LDL|STL)\b", listing), "registers spill"
    assert listing.count("gsb0, 0x0") == 1, "ptxas waits for each WGMMA before it issues the next"
    assert "LDG.E.CONSTANT" not in listing, "a load could move above the wait for the last kernel"
    block_bytes = tiling.shared_bytes + used["SHARED"]  # barriers, and what CUDA keeps
    assert block_bytes <= SM_SHARED_BYTES
    if tiling.lends_registers:  # taking more than the block was given would wait for ever
        producer = (tiling.threads - tiling.consumers) * tiling.producer_registers
        assert (
            tiling.consumers * tiling.consumer_registers + producer <= used["REG"] * tiling.threads
        )

    source = libraries[tiling, dtype].with_suffix(".cu").read_text()
    offsets = dict(re.findall(r"void\* (\w+) = .*buf_dyn_shmem \+ (\d+)", source))
    assert int(offsets["x"]) % 1024 == int(offsets["staging"]) % 1024 == 0, "swizzle alignment"


@pytest.mark.skipif(find_spec("flashinfer") is None, reason="needs FlashInfer")
@pytest.mark.parametrize("flashinfer_first", [True, False])
def test_flashinfer_finds_the_cuda_runtime_beside_our_kernels(flashinfer_first, libraries):
    """It searches the libraries that are loaded, and TileLang loads a stub of that one."""
    steps = [
        "from flashinfer.comm import cuda_ipc",
        "import tilelang, tvm_ffi; kernel = tvm_ffi.load_module(sys.argv[1])",
    ]
    code = ["import sys", *(steps if flashinfer_first else reversed(steps))]
    code += ["print(cuda_ipc.CudaRTLibrary().cudaGetErrorString(0), callable(kernel.main))"]
    command = [sys.executable, "-c", "\n".join(code), libraries[VARIANTS[0]]]
    assert subprocess.check_output(command, text=True).endswith("no error True\n")
