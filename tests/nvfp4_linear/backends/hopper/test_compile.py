"""Every kernel compiles for sm_90a into the machine code that it was written for. Needs no GPU."""

import re
import shutil
import subprocess

import pytest

from nvfp4_linear.backends.hopper.cost import TILINGS
from nvfp4_linear.backends.hopper.launch import kernel_spec
from nvfp4_linear.backends.hopper.tiling import SLICES
from nvfp4_linear.backends.kernel_cache import build_kernels
from tests.nvfp4_linear.backends.hopper.cases import DTYPES

pytestmark = pytest.mark.skipif(
    not all(map(shutil.which, ("nvcc", "cuobjdump", "nvdisasm"))),
    reason="needs nvcc, cuobjdump and nvdisasm",
)
VARIANTS = [(tiling, dtype) for dtype in DTYPES for tiling in TILINGS]
SM_SHARED_BYTES = 228 << 10


@pytest.fixture(scope="module")
def libraries():
    return dict(zip(VARIANTS, build_kernels([kernel_spec(*v) for v in VARIANTS]), strict=True))


@pytest.mark.parametrize("tiling, dtype", VARIANTS, ids=str)
def test_machine_code(tiling, dtype, libraries, tmp_path):
    library, cubin = libraries[tiling, dtype].read_bytes(), tmp_path / "kernel.cubin"
    cubin.write_bytes(library[library.index(b"\x7fELF", 1) :])
    command = ["cuobjdump", "-sass", "-res-usage", cubin]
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
