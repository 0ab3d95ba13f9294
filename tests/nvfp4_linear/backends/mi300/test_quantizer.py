"""The kernel that rounds activations gives the bytes and scales of the scheme, in the simulator."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import pad

from nvfp4_linear import fp8
from tests.nvfp4_linear.backends.mi300.cases import DTYPES, kernels

pytestmark = [
    pytest.mark.usefixtures("simulator"),
    pytest.mark.parametrize("dtype", DTYPES, ids=str),
]


def assert_follows_the_scheme(x):
    values, scales = kernels(x.dtype).round_tokens(x)
    expected = fp8.round_tokens(x)
    expected_bytes, is_finite = expected.values.view(torch.uint8), expected.scales.isfinite()
    expected_bytes = pad(expected_bytes.where(expected_bytes != 0x80, 0), (0, -x.shape[1] % 128))
    assert values[is_finite].equal(expected_bytes[is_finite])
    assert scales[is_finite].equal(expected.scales[is_finite])
    assert scales[~is_finite].isnan().all()


@given(tokens=st.integers(1, 9), columns=st.integers(1, 5000), size=st.integers(-24, 8))
def test_any_shape(dtype, tokens, columns, size):
    torch.manual_seed(columns)
    assert_follows_the_scheme((torch.randn(tokens, columns) ** 3 * 2.0**size).to(dtype))


def test_every_16_bit_value(dtype):
    """Among its neighbours, beside a 448 that makes many of them ties, and among any others."""
    every = torch.arange(1 << 16).short().view(dtype).view(-1, 64)
    assert_follows_the_scheme(every)
    assert_follows_the_scheme(torch.cat([every, torch.full_like(every, 448)], dim=1))
    assert_follows_the_scheme(every.flatten()[torch.randperm(1 << 16)].view(-1, 32))
