import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nvfp4_linear import NVFP4Error
from nvfp4_linear.moe.activation import Activation, silu_reaches


@given(st.floats(0.01, 1000))
def test_a_limit_after_silu_is_a_limit_before_it(limit):
    gate = torch.linspace(-2, 2, 101) * (limit + 2)
    actual = Activation(gated=False, gate_limit=silu_reaches(limit)).apply(gate)
    torch.testing.assert_close(actual, torch.nn.functional.silu(gate).clamp(max=limit))


def test_unknown_settings_are_refused():
    with pytest.raises(NVFP4Error, match="'mish'; choose from silu"):
        Activation("mish")
    with pytest.raises(NVFP4Error, match="positive"):
        Activation(up_limit=0)
