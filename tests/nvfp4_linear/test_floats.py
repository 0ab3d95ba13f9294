"""from_linear matches the layer that it is given, or refuses it."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from nvfp4_linear import NVFP4Error, NVFP4Linear


class Scaled(nn.Linear):
    def forward(self, x):
        return 10 * super().forward(x)


class Called(nn.Linear):
    def __call__(self, x):
        return 10 * super().__call__(x)


def changed(change):
    linear = nn.Linear(64, 64)
    change(linear)
    return linear


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Scaled(64, 64), "Scaled has a forward of its own"),
        (lambda: Called(64, 64), "Called has a forward of its own"),
        (lambda: nn.Embedding(64, 64), "Embedding is neither"),
        (lambda: nn.LazyLinear(64), "lazy"),
        (lambda: NVFP4Linear(64, 64), "already quantized"),
        (lambda: changed(lambda m: setattr(m, "forward", torch.sin)), "given a forward"),
        (lambda: changed(lambda m: m.register_forward_hook(print)), "hooks"),
        (lambda: changed(lambda m: m.register_full_backward_pre_hook(print)), "hooks"),
        (lambda: changed(lambda m: m.register_state_dict_pre_hook(print)), "hooks"),
        (lambda: changed(lambda m: prune.l1_unstructured(m, "weight", 0.5)), "hooks"),
        (lambda: changed(lambda m: setattr(m, "backend", "mine")), "its backend would hide"),
    ],
)
def test_a_layer_that_may_do_more_is_refused(make, reason):
    with pytest.raises(NVFP4Error, match=reason):
        NVFP4Linear.from_linear(make())


def conv1d(rows):
    return pytest.importorskip("transformers.pytorch_utils").Conv1D(rows, 64)


def falcon():
    return pytest.importorskip("transformers.models.falcon.modeling_falcon").FalconLinear(64, 24)


@pytest.mark.parametrize(
    "make",
    [falcon, lambda: conv1d(64), lambda: conv1d(24), lambda: changed(parametrizations.weight_norm)],
)
def test_another_form_of_the_same_product_is_matched(make):
    original, x = make(), torch.randn(2, 30, 64)
    assert torch.dist(NVFP4Linear.from_linear(original)(x), original(x)) < 0.1 * original(x).norm()


def test_what_a_layer_has_gained_is_kept():
    linear = nn.Linear(64, 64).eval()
    linear.tag, linear.gain, linear.norm = "mine", nn.Parameter(torch.ones(3)), nn.LayerNorm(3)
    linear.register_buffer("kept", torch.ones(1))
    linear.register_buffer("scratch", torch.ones(1), persistent=False)
    layer = NVFP4Linear.from_linear(linear)
    for name in "tag", "gain", "norm", "kept", "scratch", "training":
        assert getattr(layer, name) is getattr(linear, name)
    assert layer.state_dict().keys() == {*linear.state_dict(), "weight_scale", "weight_scale_2"}
