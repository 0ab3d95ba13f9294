"""The two kernels around cuBLAS compile for the chips. Needs no GPU."""

import pytest
import torch

from nvfp4_linear.backends import BACKENDS
from tests.nvfp4_linear.backends.cuda.machine_code import compile_all


@pytest.mark.parametrize("arch, dtype", [("sm_100a", torch.bfloat16), ("sm_110a", torch.float16)])
def test_machine_code(arch, dtype):
    quantizer, epilogue = compile_all(BACKENDS["sm100"].kernel_specs(arch, dtype, "fp4"))
    quantizer.assert_sound(arch), epilogue.assert_sound(arch)
    assert quantizer.count(r"F2FP\.SATFINITE\.E2M1") == 8
    assert epilogue.count(r"STG\.E\.128") == 1
