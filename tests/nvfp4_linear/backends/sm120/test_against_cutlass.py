"""Our atoms, our instruction and its twin, held to the CUTLASS in TileLang. Needs no GPU."""

import re
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from nvfp4_linear.backends import sm120
from nvfp4_linear.backends.sm120.layout import ATOMS, TOKEN_ATOMS, code_word, scale_word, token_word
from tests.nvfp4_linear.backends.cuda.cases import random_weight

CUTLASS = Path(find_spec("tilelang").origin).parent / "3rdparty/cutlass/include"
OURS = Path(sm120.__file__).parent


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    from tilelang.env import CUDA_HOME

    if not CUDA_HOME or not shutil.which("g++"):
        pytest.skip("needs g++ and CUDA's headers: pip install 'tilelang[nvcc]'")
    source, program = (
        Path(__file__).with_name("cutlass_probe.cpp"),
        tmp_path_factory.mktemp("probe") / "probe",
    )
    nvcc = Path(CUDA_HOME, "bin/nvcc")  # which hands a .cpp file to g++, with CUDA's headers
    options = "-std=c++20", "-w", "-U__NVCC__", f"-I{CUTLASS}", f"-I{OURS}", "-c", source
    subprocess.run([nvcc, *options, "-o", f"{program}.o"], check=True)
    subprocess.run(["g++", "-pthread", f"{program}.o", "-o", program], check=True)
    return program


@pytest.mark.parametrize("scale_bytes", [(0, 127), (0, 12), (0x38, 0x48)])
@pytest.mark.parametrize("strip, frag", [(0, 0), (1, 1), (0, 2), (1, 3)])
def test_an_mma_of_our_atoms_is_their_product(strip, frag, scale_bytes, probe):
    """The registers are what kernel.py passes, and the sums lie as the epilogue takes them."""
    w, x = (random_weight(32, 64, "cpu", scale_bytes) for _ in "wx")
    for matrix in w, x:
        matrix.global_scale.fill_(1)
    w_strips, x_strips = (
        layout.pack(matrix)[:, 0].view(torch.uint32).tolist()
        for layout, matrix in ((ATOMS, w), (TOKEN_ATOMS, x))
    )
    registers = [strip, frag]
    for lane in range(32):
        own, word = lane // 2 % 2, scale_word(lane, lane % 2)
        registers += [*w_strips[strip][code_word(lane) :][:4], w_strips[own][word]]
        registers += [x_strips[frag // 2][token_word(lane, frag % 2, half)] for half in (0, 1)]
        registers += [x_strips[own][word]]
    output = subprocess.check_output([probe], input=" ".join(map(str, registers)), text=True)
    sums = torch.tensor([float(line) for line in output.split()], dtype=torch.float64)

    # Lane 4g + t has, as its sum 2r + j, row 2g + r and token 2t + j.
    by_cutlass, by_twin = sums.view(2, 8, 4, 2, 2).transpose(2, 3).reshape(2, 16, 8)
    rows = w.dequantize().double()[16 * strip :][:16]
    tokens = x.dequantize().double()[8 * frag :][:8]
    assert torch.equal(by_cutlass, rows @ tokens.T)
    assert ((by_twin - by_cutlass).abs() <= 2**-21 * (rows.abs() @ tokens.abs().T)).all()


def test_the_instruction_is_spelled_as_cutlass_spells_it():
    [ours] = re.findall(r'"(mma\.sync\S+) "', (OURS / "kernel.cuh").read_text())
    assert f'"{ours} "' in (CUTLASS / "cute/arch/mma_sm120.hpp").read_text()
