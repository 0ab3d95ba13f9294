"""What a kernel compiled to. Needs no GPU."""

import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest

from nvfp4_linear.backends.kernel_cache import build_kernels

knobs = pytest.importorskip("triton.knobs", reason="needs Triton's copy of cuobjdump")

TESTS_EVERY_KERNEL = bool(os.environ.get("NVFP4_TL_EVERY_KERNEL"))


class MachineCode(NamedTuple):
    library: Path
    listing: str
    used: dict[str, int]  # REG, STACK and SHARED, which is the static part
    offsets: dict[str, int]  # of the buffers in dynamic shared memory

    def count(self, pattern: str) -> int:
        return len(re.findall(pattern, self.listing))

    def assert_sound(self, arch: str) -> None:
        assert f"code for {arch}" in self.listing
        assert self.used["STACK"] == 0 and not self.count(r"\b(LDL|STL)\b"), "registers spill"
        assert not self.count(r"BPT\.TRAP")
        if arch.endswith("a"):
            assert self.count("ACQBULK"), "it does not wait for the kernel before"
            assert not self.count(r"LDG\S*CONSTANT"), "a load could move above that wait"

    def shared_bytes(self, tiling) -> int:
        """At most: each buffer may have been moved up to a multiple of 1024 bytes."""
        dynamic = tiling.shared_bytes + 1024 * (len(self.offsets) - 1)
        assert max(self.offsets.values()) < dynamic
        return dynamic + self.used["SHARED"]

    def assert_can_lend(self, tiling, producer: int, consumer: int) -> None:
        """Taking more registers than the block was given would wait for ever."""
        assert self.count("USETMAXREG") == 2
        wanted = tiling.consumers * consumer + (tiling.threads - tiling.consumers) * producer
        assert wanted <= self.used["REG"] * tiling.threads


def compile_all(specs) -> list[MachineCode]:
    from tilelang.env import CUDA_HOME

    if not CUDA_HOME:
        pytest.skip("needs nvcc: pip install 'tilelang[nvcc]'")
    return [_disassemble(library) for library in build_kernels(specs)]


def compile_tilings(family, arch, dtype, which: str) -> dict:
    """Of "some" tilings, or of the "widest". NVFP4_TL_EVERY_KERNEL=1 takes them all."""
    specs = dict(zip(family.costs.tilings, family.specs(arch, dtype), strict=False))
    step = 1 if TESTS_EVERY_KERNEL else {"some": 3, "widest": len(specs)}[which]
    tilings = list(specs)[::-step]
    return dict(zip(tilings, compile_all([specs[tiling] for tiling in tilings]), strict=True))


def _disassemble(library: Path) -> MachineCode:
    contents = library.read_bytes()
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        Path(cubin.name).write_bytes(contents[contents.index(b"\x7fELF", 1) :])
        command = [knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", cubin.name]
        listing = subprocess.check_output(command, text=True)
    used = {name: int(value) for name, value in re.findall(r"\b([A-Z]+):(\d+)", listing)}
    source = library.with_suffix(".cu").read_text()
    offsets = re.findall(r"void\* (\w+) = .*buf_dyn_shmem \+ (\d+)", source)
    return MachineCode(library, listing, used, {name: int(at) for name, at in offsets})
