"""`activations="fp8"` on Hopper: long sums, odd rows, and the layout that a layer holds."""

import pytest
import torch
from torch import nn

from nvfp4_linear import NVFP4Error, NVFP4Experts, NVFP4Linear
from nvfp4_linear.backends.reference import rounded_tokens, rounded_weight
from nvfp4_linear.quantize import quantize
from tests.nvfp4_linear.backends.cuda.cases import (
    HOPPER,
    REFERENCE,
    Case,
    random_weight,
)
from tests.nvfp4_linear.support import same_bits


@pytest.mark.hopper
@pytest.mark.parametrize("one_sign", [False, True])
def test_a_long_sum_is_as_close_as_a_short_one(one_sign):
    """Left in WGMMA's accumulator, each product would be cut to the whole sum's 14 bits."""

    def error(columns):
        x, matrix = torch.randn(2, 256, columns, device="cuda")
        x, matrix = (x.abs() / 64, matrix.abs()) if one_sign else (x, matrix)
        case = Case(x.half(), quantize(matrix, "rtn"), x.new_zeros(256).half(), "fp8")
        y, expected = case.through(HOPPER, batch_invariant=True), case.through(REFERENCE).float()
        return (y - expected).norm() / expected.norm()

    assert error(28672) <= 1.25 * error(4096) <= (0.1 if one_sign else 2**-8)


@pytest.mark.hopper
def test_rows_with_a_huge_weight_or_scales_far_apart_are_what_the_reference_gives():
    matrix = torch.randn(192, 512, device="cuda")
    matrix[0, 3] = 1e4
    matrix[64:, 256:] *= 2.0**-15
    weight, x = quantize(matrix, "rtn"), torch.randn(40, 512, device="cuda").bfloat16()
    x[20:, :256] = 0
    y = Case(x, weight, x.new_zeros(192), "fp8").through(HOPPER)
    x, matrix = rounded_tokens(x, "fp8"), rounded_weight(weight, "fp8")
    assert ((y - x @ matrix.T).abs() <= 2**-7 * (x.abs() @ matrix.abs().T)).all()


@pytest.mark.parametrize("kind", [NVFP4Linear, NVFP4Experts])
def test_a_live_layer_follows_a_new_setting_and_keeps_its_bytes(kind, device):
    x = torch.randn(5, 128, device=device, dtype=torch.bfloat16)
    if kind is NVFP4Linear:
        floats, inputs = (nn.Linear(128, 72, device=device, dtype=x.dtype),), (x,)
        make = NVFP4Linear.from_linear
    else:
        floats = torch.randn(3, 128, 128).to(x), torch.randn(3, 128, 64).to(x)
        inputs = x, torch.randint(3, (5, 2), device=device), torch.rand(5, 2, device=device)
        make = NVFP4Experts.from_floats
    layer = make(*floats)
    stored = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    for setting in "fp8", "a16":
        layer.activations = setting
        assert same_bits(layer(*inputs), make(*floats, activations=setting)(*inputs))
        assert all(same_bits(stored[name], held) for name, held in layer.state_dict().items())
    with pytest.raises(NVFP4Error, match="fp9"):
        layer.activations = "fp9"
    assert layer.activations == "a16"


def test_a_matrix_that_is_laid_out_for_fp8_runs_in_nothing_else():
    held = HOPPER.prepare_for(random_weight(64, 64, "cpu"), "fp8")
    with pytest.raises(NVFP4Error, match="prepared for fp8"):
        HOPPER.precision(held.weight_scale.shape, "a16")
