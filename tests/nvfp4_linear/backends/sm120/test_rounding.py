"""The quantizer's arithmetic, built for the CPU: its divisions, and the twin's E2M1 conversion."""

import ctypes
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from nvfp4_linear.backends import sm120
from nvfp4_linear.format import E2M1_SIGN, encode_e2m1, unpack_codes
from nvfp4_linear.quantize.matrix import global_scale_for
from nvfp4_linear.quantize.tokens import TOP_SCALE
from tests.nvfp4_linear.backends.sm120.cases import STEPS, TIES

SOURCE = """
#include <cmath>
#define __device__
#define __forceinline__ inline
#define __noinline__
#define __shfl_sync(mask, value, lane) value
struct { int x; } threadIdx;
#include "divide.cuh"
#include "twin.cuh"
using namespace nvfp4;
extern "C" void quotients(int count, float *out, float *value, float *divisor, float *inverse) {
  for (int i = 0; i < count; ++i)
    out[i] = divide(value[i], inverse[i], rest_of_inverse(divisor[i], inverse[i]));
}
extern "C" void words(int count, unsigned *out, float (*v)[8]) {
  for (int i = 0; i < count; ++i)
    out[i] = to_e2m1(v[i][0], v[i][1], v[i][2], v[i][3], v[i][4], v[i][5], v[i][6], v[i][7]);
}
"""


@pytest.fixture(scope="module")
def call(tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    path = tmp_path_factory.mktemp("rounding") / "rounding.so"
    options = "-O1", "-w", "-shared", "-fPIC", "-ffp-contract=off", f"-I{Path(*sm120.__path__)}"
    subprocess.run(["g++", *options, "-xc++", "-", "-o", path], input=SOURCE.encode(), check=True)
    library = ctypes.CDLL(str(path))

    def call(name, out, *inputs):
        dense = [tensor.contiguous() for tensor in torch.broadcast_tensors(*inputs)]
        library[name](out.numel(), *(ctypes.c_void_p(t.data_ptr()) for t in (out, *dense)))
        return out

    return call


def divide(call, values, divisors, inverses):
    return call("quotients", torch.empty((values / divisors).shape), values, divisors, inverses)


def around(values, places=3):
    """Along a new first axis, each float32 and its neighbours."""
    offsets = torch.arange(-places, places + 1).int().view(-1, *[1] * values.ndim)
    return (values.view(torch.int32) + offsets).view(torch.float32)


def test_the_twin_rounds_as_the_reference_on_and_around_every_tie(call):
    sizes = torch.cat([around(TIES).flatten(), torch.arange(0, 9, 1 / 64), torch.tensor([3e38])])
    values = torch.cat([sizes, -sizes]).repeat(8).view(-1, 8)  # so each is in several nibbles
    words = call("words", torch.empty(len(values), dtype=torch.int32), values)
    expected = encode_e2m1(values) | values.signbit() * E2M1_SIGN  # the quantizer clears -0 itself
    assert unpack_codes(words.view(torch.uint8)).view(-1, 8).equal(expected.byte())


@pytest.mark.parametrize(
    "dtype, lowest, highest",
    [(torch.bfloat16, 1, 0x7F7F), (torch.float16, 0x3C00, 0x3FFF)],
    ids=["every bfloat16", "every mantissa of float16, whose exponents all keep far from a limit"],
)
@pytest.mark.parametrize("method", TOP_SCALE)
def test_dividing_by_a_token_scale_is_exact(call, method, dtype, lowest, highest):
    """For each largest value, every mantissa below it. A lower binade only moves the exponent."""
    bits = torch.arange(lowest, highest + 1)[:, None]
    below = (bits - torch.arange(round(1 / torch.finfo(dtype).eps))).clamp(min=0)
    largest, values = (each.short().view(dtype).float() for each in (bits, below))
    scales = global_scale_for(largest, TOP_SCALE[method])
    found, expected = divide(call, values, scales, 1 / scales), values / scales
    differs = found != expected
    # At the very top the inverse underflows, and a few quotients are a last place off. Every tie of
    # a code or a scale is a bfloat16, and those few are far from any.
    count, top = {"rtn": (4, 2.0**126), "four_or_six": (14, 2.0**124)}[method]
    assert differs.sum() <= count and (largest[differs.any(dim=1)] > top).all()
    for quotient, wanted in zip(found[differs], expected[differs], strict=True):
        assert quotient in around(wanted, 1)
        assert around(wanted).view(torch.int32).bitwise_and(0xFFFF).all()


def test_dividing_by_six_is_exact(call):
    values, six = torch.arange(0x3F800000, 0x40000000).int().view(torch.float32), torch.tensor(6.0)
    assert divide(call, values, six, 1 / six).equal(values / six)


def test_dividing_by_a_block_scale_keeps_every_value_on_its_side_of_every_tie(call):
    """There the inverse is only the GPU's estimate, which is within two last places."""
    values = around(STEPS[:, None] * TIES)
    for inverses in around(1 / STEPS[:, None]):
        found = divide(call, values, STEPS[:, None], inverses)
        assert encode_e2m1(found).equal(encode_e2m1(values / STEPS[:, None]))
