"""The grouped experts, in the simulator."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nvfp4_linear import NVFP4Experts
from nvfp4_linear.backends import BACKENDS
from nvfp4_linear.backends.mi300.launch import Routing
from nvfp4_linear.backends.mi300.tiling import tilings_of
from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.moe import Activation, Adapter, stack
from nvfp4_linear.moe.loop import loop_over_experts
from tests.nvfp4_linear.backends.mi300.cases import assert_is_product, kernels, random_weight
from tests.nvfp4_linear.moe.cases import Case, random_routing
from tests.nvfp4_linear.support import same_bits

pytestmark = pytest.mark.usefixtures("simulator")
BACKEND = BACKENDS["mi300"]


@given(
    ids=st.lists(st.integers(-3, 7), min_size=1, max_size=200),
    block_m=st.sampled_from([1, 4, 16, 128]),
    is_one_token=st.booleans(),
)
def test_each_route_is_in_one_tile_of_its_own_expert(ids, block_m, is_one_token):
    ids = torch.tensor(ids, dtype=torch.int32)
    routing = Routing.of(ids[None] if is_one_token else ids[:, None], 5, block_m)
    assert sorted(routing.order.tolist()) == list(range(len(ids)))
    assert (routing.starts[0], routing.starts[-1]) == (0, len(ids))
    assert routing.ids.clamp(-1, 5).equal(ids[routing.order].clamp(-1, 5))
    for tile in routing.ids.tensor_split(routing.starts):
        assert len(tile) <= block_m and len(tile.unique()) <= 1


@pytest.mark.parametrize("tiling", tilings_of("auto"), ids=str)
def test_every_tiling_multiplies_a_route_by_its_expert(tiling):
    """Expert 0 has more than a tile, and expert 1 has nothing."""
    matrices, bias = [random_weight(22, 200) for _ in range(3)], torch.randn(3, 22).bfloat16()
    x = torch.randn(tiling.block_m + 3, 200).bfloat16()
    others = torch.tensor([-1, 2, 3, 2, -7])[torch.arange(len(x)) % 5]
    ids = torch.stack([others, torch.zeros(len(x))], dim=1).int()
    stacked, routing = stack(BACKEND, 3, matrices.__getitem__), Routing.of(ids, 3, tiling.block_m)
    y = kernels(x.dtype).multiply(tiling, x, stacked, bias, routing).unflatten(0, ids.shape)
    for expert in (0, 2):
        own, inputs = y[ids == expert], x[(ids == expert).any(dim=1)]
        assert_is_product(own, inputs, matrices[expert], bias[expert], tiling.precision)
    assert not y[(ids < 0) | (ids > 2)].any()


@pytest.mark.parametrize("activations", ["a16", "fp8"])
@pytest.mark.parametrize("has_adapter", [False, True])
@pytest.mark.parametrize("tokens", [1, 21])
def test_a_layer_gives_what_the_loop_does(tokens, has_adapter, activations):
    case = Case.random(4, 136, 72, Activation(offset=1.0), bias=True)
    x, (ids, weights) = torch.randn(tokens, 136).half(), random_routing(tokens, 3, 4)
    ids[0, 0], weights[ids < 0] = 1, torch.nan
    mixer = torch.randn(3 * 72, 136) / 15
    lora = Adapter(
        torch.randn(tokens * 3, 144).half(), lambda h: h.float().view(tokens, -1) @ mixer
    )
    arguments, settings = (x, ids, weights, case.held("mi300")), (False, activations)
    adapter = lora if has_adapter else None
    y = BACKEND.experts(*arguments, *settings, adapter)
    expected = loop_over_experts(*arguments, BACKEND, *settings, adapter)
    assert (y.dtype, y.shape) == (x.dtype, x.shape)
    assert (y.float() - expected).norm() <= torch.finfo(x.dtype).eps * expected.float().norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_any_number_of_experts_takes_two_launches(simulator, dtype):
    up, down = torch.randn(9, 2 * 24, 40).bfloat16() / 9, torch.randn(9, 40, 24).bfloat16() / 9
    routed = torch.randn(5, 40).to(dtype), torch.rand(5, 9).topk(2).indices, torch.rand(5, 2)
    ours, reference = (
        NVFP4Experts.from_floats(up, down, backend=b) for b in ("mi300", "reference")
    )
    ours(*routed), simulator.launched.clear()
    y, expected = ours(*routed), reference(*routed).float()
    assert simulator.launched == ["mi300_bfloat16_a16_16x16"] * 2
    assert y.dtype == dtype and (y - expected).norm() <= 2**-7 * expected.norm()


def test_the_host_never_reads_the_routing(monkeypatch):
    """A graph could not capture that. On the meta device, which has no values, it would raise."""
    ready = kernels(torch.bfloat16)
    monkeypatch.setattr(BACKEND, "_kernels", lambda *_: ready)
    monkeypatch.setattr("nvfp4_linear.backends.mi300.hip.Kernel.launch", lambda *_: None)
    held = Case.random(4, 40, 24, Activation()).held("mi300", "meta")
    inputs = (each.to("meta") for each in (torch.ones(9, 40), *random_routing(9, 2, 4)))
    assert BACKEND.experts(*inputs, held, False, "fp8").shape == (9, 40)


def test_batch_invariant_mode_keeps_a_token_from_all_others():
    held = Case.random(3, 40, 24, Activation()).held("mi300")
    x, ids, weights = torch.randn(9, 40).bfloat16(), *random_routing(9, 2, 3)
    x[0], ids[0] = torch.nan, 1
    whole = BACKEND.experts(x, ids, weights, held, True, "auto")
    for part in (slice(8, 9), slice(1, 6)):
        y = BACKEND.experts(x[part], ids[part], weights[part], held, True, "auto")
        assert same_bits(y, whole[part]) and y.isfinite().all()


def test_experts_of_another_form_never_reach_a_kernel():
    held = Case.random(3, 40, 24, Activation()).held("mi300")
    damaged = held._replace(down=held.down._replace(weight=held.down.weight[:2]))
    with pytest.raises(NVFP4Error, match=r"holds a 40 x 24 matrix as int32 \[3, "):
        BACKEND.experts(torch.ones(2, 40), *random_routing(2, 2, 3), damaged, False, "auto")
