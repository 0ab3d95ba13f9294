"""Count the instructions in the inner loops of kernels for chips that we cannot time. Needs no GPU.

    python benchmarks/instruction_counts.py [OTHER.cubin ...]

A count is of one turn of the shortest loop that does the work, along its shortest path: what runs
when no barrier has to be waited for and no slow case is met. NOPs count, since they take a slot.
Each cubin that is named gets the count of SM120's GEMM, to compare another kernel with ours.
"""

import argparse
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import torch
from triton import knobs

from nvfp4_linear.backends import mma
from nvfp4_linear.backends.cuda.cost import Chip
from nvfp4_linear.backends.cuda.schedule import Problem
from nvfp4_linear.backends.kernel_cache import KernelSpec, build_kernels
from nvfp4_linear.backends.mi300 import compiler, tiling
from nvfp4_linear.backends.mma.tiling import WarpTiling
from nvfp4_linear.backends.sm120 import FP4, FP4_SEARCH
from nvfp4_linear.format import BLOCK

DTYPE = torch.bfloat16
RTX_5090 = Chip(sms=170, l2_bytes=96 << 20, bandwidth=1792)
MI300X_COMPUTE_UNITS = 304
LLAMA_ROWS = (4096, 6144, 28672)  # of Llama 3.1 8B's layers


class Instruction(NamedTuple):
    address: int
    opcode: str
    target: int | None = None  # of a branch
    falls_through: bool = True


def read_sass(file: Path) -> Iterator[Instruction]:
    """Of a cubin, or of a TileLang library, which embeds one."""
    contents = file.read_bytes()
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        start = contents.index(b"\x7fELF", 0 if file.suffix == ".cubin" else 1)
        Path(cubin.name).write_bytes(contents[start:])
        command = [knobs.nvidia.cuobjdump.path, "-sass", cubin.name]
        listing = subprocess.check_output(command, text=True)
    for address, guard, opcode, rest in re.findall(r"/\*(\w+)\*/ +(@\S+ )?([\w.]+)(.*);", listing):
        if opcode.startswith("BRA"):
            *conditions, target = rest.split(",")
            yield Instruction(int(address, 16), opcode, int(target, 16), bool(guard or conditions))
        else:
            yield Instruction(int(address, 16), opcode)


def read_gcn(code_object: Path) -> Iterator[Instruction]:
    objdump = Path(compiler.find_clang()).resolve().with_name("llvm-objdump")
    listing = subprocess.check_output([objdump, "-d", code_object], text=True)
    for opcode, operands, digits in re.findall(r"^\t(\w+)(.*)// (\w+):", listing, re.M):
        address, target = int(digits, 16), None
        if "branch" in opcode:  # by a signed 16-bit count of words
            target = address + 4 + 4 * ((int(operands) ^ 0x8000) - 0x8000)
        yield Instruction(address, opcode, target, opcode != "s_branch")


def inner_loop(code: list[Instruction], work: str) -> Counter[str]:
    """The opcodes on the path that does most of `work`, an opcode's start, in the fewest steps."""

    def rank(path: Counter[str]) -> tuple[int, int]:
        return -count(path, work), path.total()

    turns = []
    for last in code:
        if last.target is None or last.target > last.address:
            continue
        body = [each for each in code if last.target <= each.address <= last.address]
        paths: dict[int, Counter[str]] = {last.target: Counter()}
        for here, following in pairwise(body):
            if here.address not in paths:
                continue
            path = paths[here.address] + Counter([here.opcode])
            for address in here.target, following.address if here.falls_through else None:
                if address is not None and address > here.address:
                    paths[address] = min(paths.get(address, path), path, key=rank)
        if last.address in paths:
            turns.append(paths[last.address] + Counter([last.opcode]))
    return min(turns, key=rank)


def count(opcodes: Counter[str], start: str) -> int:
    return sum(times for opcode, times in opcodes.items() if opcode.startswith(start))


def built(spec: KernelSpec) -> Path:
    return build_kernels([spec])[0]


def for_each_mma(file: Path) -> float:
    loop = inner_loop(list(read_sass(file)), "OMMA")
    return loop.total() / count(loop, "OMMA")


def sm120_rows(others: list[Path]) -> Iterator[tuple[str, float]]:
    for family in FP4, FP4_SEARCH:
        *products, quantizer = family.specs("sm_120a", DTYPE)
        loop = inner_loop(list(read_sass(built(quantizer))), "STG")  # which rounds one block
        name = f"SM120's quantizer for {family.activations}"
        yield f"{name}: instructions for eight values", loop.total() * 8 / BLOCK

    chosen = FP4.costs.choose_plan(Problem(8192, 8192, 8192), RTX_5090, False).tiling
    product = built(products[list(FP4.costs.tilings).index(chosen)])
    yield "SM120's GEMM at 8192^3: instructions for each MMA", for_each_mma(product)
    for other in others:
        yield f"{other.name}: instructions for each MMA", for_each_mma(other)


def mma_rows() -> Iterator[tuple[str, float]]:
    """Loading counts too, spread over the MMAs of a stage."""
    for family, instruction in (mma.A16, "HMMA"), (mma.FP8, "QMMA"):
        for shape, spec in zip(family.costs.tilings, family.specs("sm_89", DTYPE), strict=False):
            if shape.block_m < 64:
                continue
            assert isinstance(shape, WarpTiling)
            code = list(read_sass(built(spec)))
            loop, loads = inner_loop(code, instruction), inner_loop(code, "LDGSTS")
            steps = loop.total() + loads.total() * (shape.threads / shape.consumers - 1)
            name = f"mma's {shape.block_m} x {shape.block_n} in {family.activations} on Ada"
            yield f"{name}: instructions for each MMA", steps / count(loop, instruction)


def mi300_rows() -> Iterator[tuple[str, float]]:
    chosen = {
        tiling.choose_tiling(precision, tokens, rows, MI300X_COMPUTE_UNITS, False)
        for precision in tiling.TILINGS
        for tokens in range(128, 513)
        for rows in LLAMA_ROWS
    }
    for name in sorted(map(str, chosen)):
        code = read_gcn(built(compiler.kernel_spec(name, tiling.ARCH, DTYPE)))
        loop = inner_loop(list(code), "v_mfma")
        ratio = count(loop, "v_") / count(loop, "v_mfma") - 1
        yield f"MI300's {name}, at 128 to 512 tokens: other vector instructions an MFMA", ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("others", nargs="*", type=Path, metavar="OTHER.cubin")
    for rows in sm120_rows(parser.parse_args().others), mma_rows(), mi300_rows():
        for what, figure in rows:
            print(f"{figure:6.2f}  {what}")


if __name__ == "__main__":
    main()
