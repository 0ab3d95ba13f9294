import pytest
import torch

from nvfp4_linear import NVFP4Error
from nvfp4_linear.backends import BACKENDS
from nvfp4_linear.moe import stack, unstack
from nvfp4_linear.quantize import quantize


@pytest.mark.parametrize("backend", BACKENDS.values(), ids=BACKENDS)
def test_each_expert_comes_back_bit_for_bit(backend):
    matrices = [quantize(torch.randn(70, 80) * size) for size in (1, 2, 4)]
    stacked = stack(backend, 3, matrices.__getitem__)
    assert (stacked.weight_scale_2.dtype, stacked.weight_scale_2.shape) == (torch.float32, (3, 70))
    for index, matrix in enumerate(matrices):
        restored = unstack(backend, stacked, index, 80)
        assert torch.equal(restored.codes, matrix.codes)
        assert torch.equal(restored.scales, matrix.scales)
        assert torch.equal(restored.global_scale, matrix.global_scale.expand(70))


def test_unlike_experts_are_refused():
    with pytest.raises(NVFP4Error, match=r"Expert 1 has a \[4, 32\] matrix .* \[4, 16\]"):
        stack(BACKENDS["reference"], 2, lambda index: quantize(torch.randn(4, 16 << index)))
