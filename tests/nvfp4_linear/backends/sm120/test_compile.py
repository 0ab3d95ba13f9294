"""The SM120 kernels compile to the block-scaled instruction, and fit the chip. Needs no GPU."""

import re

import pytest
import torch

from nvfp4_linear.backends.sm120 import FP4, FP4_SEARCH
from nvfp4_linear.backends.sm120.tiling import TILINGS, PingPongTiling
from nvfp4_linear.errors import CompileError
from tests.nvfp4_linear.backends.cuda.machine_code import compile_all

SHARED_BYTES = 101_376
RELEASE = r"SYNCS\.ARRIVE\.TRANS64\.A1T0"


@pytest.mark.parametrize("arch, dtype", [("sm_120a", torch.bfloat16), ("sm_121a", torch.float16)])
def test_machine_code(arch, dtype):
    *products, quantizer = compile_all(FP4.specs(arch, dtype))
    quantizer.assert_sound(arch)
    assert quantizer.count(r"F2FP\.SATFINITE\.E2M1") == 8
    for tiling, code in zip(TILINGS, products, strict=True):
        code.assert_sound(arch)
        instruction = r"OMMA\.SF\.16864\.F32\.E2M1\.E2M1\.UE4M3\.4X"
        assert code.count(instruction) == tiling.k_atoms * tiling.strips * tiling.token_frags
        assert code.count("UTMALDG") == 2 and not code.count(r"\bCALL\b")
        # A stage is released, and in ping-pong then a turn, with no load since the proxy fence.
        order = re.findall(rf"\bLDS\b|FENCE\.VIEW\.ASYNC|{RELEASE}", code.listing)
        steps = "".join(name[0] for name in order)
        assert re.findall("(.)(S+)", steps) == [
            ("F", "S" * (1 + isinstance(tiling, PingPongTiling)))
        ]
        assert code.shared_bytes(tiling) <= SHARED_BYTES
        assert code.offsets["x"] % 128 == code.offsets["w"] % 128 == 0, "for TMA"
        if tiling.lends_registers(arch):
            code.assert_can_lend(tiling, tiling.producer_registers, tiling.consumer_registers)
            assert tiling.threads == 384, "registers are lent by one warpgroup to two"


def test_the_search_converts_twice_and_back():
    [quantizer] = compile_all(FP4_SEARCH.specs("sm_120a", torch.bfloat16)[-1:])
    quantizer.assert_sound("sm_120a")
    assert quantizer.count(r"F2FP\.SATFINITE\.E2M1") == quantizer.count(r"F2FP\.F16\.E2M1") == 16


def test_the_plain_target_is_an_error_and_not_a_trap():
    with pytest.raises(CompileError, match=r"not supported on \.target 'sm_120'"):
        compile_all(FP4.specs("sm_120", torch.bfloat16)[:1])
