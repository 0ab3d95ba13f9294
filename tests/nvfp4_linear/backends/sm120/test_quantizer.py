"""The kernel that quantizes activations gives the reference's codes and scales, bit for bit."""

import platform
from pathlib import Path

import pytest
import torch

from nvfp4_linear.backends import sm120
from nvfp4_linear.backends.cuda.selfcheck import checked_kernels
from nvfp4_linear.backends.selfcheck import Trial
from nvfp4_linear.backends.sm100 import layout as sm100_layout
from nvfp4_linear.backends.sm120.layout import TOKEN_ATOMS
from nvfp4_linear.quantize.tokens import TOP_SCALE, quantize_tokens
from tests.nvfp4_linear.backends.cuda.cases import DTYPES, awkward_tokens
from tests.nvfp4_linear.backends.mma.lanes import Kernel
from tests.nvfp4_linear.backends.sm120.cases import tied_tokens

on_a_gpu = pytest.mark.nvidia(9, 12)
on_the_cpu = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64's float16")
TWIN = [Path(*sm120.__path__, name) for name in ("divide.cuh", "twin.cuh")]


@on_a_gpu
@pytest.mark.parametrize("search", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_codes_and_scales(dtype, search):
    kernels = checked_kernels(sm120.FP4_SEARCH if search else sm120.FP4, 0, dtype)
    tied = tied_tokens(dtype, TOP_SCALE["four_or_six" if search else "rtn"])
    for x in tied, *(awkward_tokens(k, dtype) for k in (8, 72, 2048, 4104)):
        atoms, options = kernels.operand(x.cuda())
        for expected in quantize_tokens(x, search), quantize_tokens(x.cuda(), search).to("cpu"):
            assert_holds(expected, atoms.cpu(), options["TokenScale"].cpu())


@on_the_cpu
@pytest.mark.parametrize("method, dtype", [("rtn", torch.float16), ("four_or_six", torch.bfloat16)])
def test_its_source_on_the_cpu(method, dtype, tmp_path):
    kernel = Kernel("sm120.quantizer", [method], dtype, tmp_path, "sm_90a", TWIN)
    coarse = Trial.of((8, 8, 4104), torch.device("cpu"), dtype, "fp4").x  # whose errors often tie
    for x in tied_tokens(dtype, TOP_SCALE[method]), few_awkward_tokens(dtype), coarse:
        atoms = torch.zeros(TOKEN_ATOMS.packed_shape(*x.shape), dtype=torch.int32)
        kernel(x, atoms, token_scales := torch.empty(len(x)), blocks=len(x))
        assert_holds(quantize_tokens(x, method != "rtn"), atoms, token_scales)


@on_the_cpu
def test_its_source_for_sm100_on_the_cpu(tmp_path):
    kernel = Kernel("sm100.quantizer", ["four_or_six"], torch.float16, tmp_path, "sm_90a", TWIN)
    x = few_awkward_tokens(torch.float16)
    expected = sm100_layout.prepare(quantize_tokens(x, search=True))
    codes, scales = (torch.full_like(each, 0xFF) for each in expected[:2])
    kernel(x, codes.view(torch.int32), scales.view(torch.int32), torch.empty(128), blocks=128)
    assert codes.equal(expected.weight) and scales.equal(expected.weight_scale)


def few_awkward_tokens(dtype):
    x = awkward_tokens(72, dtype)
    return torch.cat([x[:500:10], x[500:510]])


def assert_holds(expected, atoms, token_scales):
    codes, scales = TOKEN_ATOMS.unpack(atoms, len(token_scales))
    assert codes.equal(expected.codes) and scales.equal(expected.scales)
    torch.testing.assert_close(token_scales, expected.global_scale, rtol=0, atol=0, equal_nan=True)
