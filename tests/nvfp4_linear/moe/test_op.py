import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nvfp4_linear import NVFP4Error
from nvfp4_linear.moe import Activation, loop
from nvfp4_linear.moe.op import apply_experts, flatten
from tests.nvfp4_linear.moe.cases import ACTIVATIONS, Case, random_routing

CLOSE = {"rtol": 1e-5, "atol": 1e-5}  # float32 sums of at most a few hundred products


@given(
    count=st.integers(1, 6),
    hidden=st.integers(1, 130),
    inner=st.integers(1, 130),
    tokens=st.integers(0, 9),
    top=st.integers(0, 4),
    activation=st.sampled_from(ACTIVATIONS),
    bias=st.booleans(),
)
def test_op_is_the_weighted_sum_of_experts(count, hidden, inner, tokens, top, activation, bias):
    case = Case.random(count, hidden, inner, activation, bias)
    inputs = torch.randn(hidden, tokens).T, *random_routing(tokens, top, count)
    y = torch.ops.nvfp4_tl.experts(*inputs, *flatten(case.held()), "reference", False, "auto")
    assert y.is_contiguous()
    torch.testing.assert_close(y, case.expected(*inputs).float(), **CLOSE)


def test_512_experts_of_which_most_are_idle():
    case = Case.random(512, 16, 16, Activation())
    inputs = torch.randn(5, 16), *random_routing(5, 8, 512)
    y = apply_experts(*inputs, case.held(), "reference")
    torch.testing.assert_close(y, case.expected(*inputs).float(), **CLOSE)


@pytest.mark.parametrize("is_capturing", [False, True])
def test_padding_and_idle_experts_spoil_nothing(monkeypatch, is_capturing):
    monkeypatch.setattr(loop, "_is_capturing", lambda x: is_capturing)
    case = Case.random(4, 32, 48, Activation(), bias=True)
    case.down_bias[3] = torch.inf
    x, weights = torch.randn(3, 32), torch.rand(3, 2)
    ids = torch.tensor([[0, 2], [1, -1], [-1, 4]], dtype=torch.int32)
    x[2] = weights[2] = weights[1, 1] = torch.nan
    y = apply_experts(x, ids, weights, case.held(), "reference")
    torch.testing.assert_close(y, case.expected(x, ids, weights).float(), **CLOSE)
    assert not y[2].any()


@pytest.mark.hopper
@pytest.mark.parametrize("backend", ["reference", "hopper"])
def test_a_cuda_graph_of_the_loop_follows_new_routing(backend):
    from nvfp4_linear.backends import BACKENDS

    experts = Case.random(4, 128, 64, Activation(), bias=True).held(backend, "cuda")
    x = torch.randn(9, 128, device="cuda", dtype=torch.bfloat16)
    ids, weights = (tensor.cuda() for tensor in random_routing(9, 2, 4))
    arguments = x, ids, weights, experts, BACKENDS[backend], True, "auto"
    loop.loop_over_experts(*arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = loop.loop_over_experts(*arguments)
    ids.copy_(random_routing(9, 2, 4)[0])
    graph.replay()
    torch.testing.assert_close(y, loop.loop_over_experts(*arguments), rtol=2**-6, atol=2**-7)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gradients_reach_the_input_and_the_routing_weights(activation):
    case = Case.random(3, 24, 20, activation, bias=True)
    ids, weights = random_routing(7, 3, 3)
    leaves = x, weights = torch.randn(7, 24, requires_grad=True), weights.requires_grad_()
    grad_y = torch.randn(7, 24)
    y = apply_experts(x, ids, weights, case.held(), "reference")
    expected = torch.autograd.grad(case.expected(x, ids, weights), leaves, grad_y.double())
    torch.testing.assert_close(torch.autograd.grad(y, leaves, grad_y), expected, **CLOSE)


def test_op_keeps_torchs_rules():
    experts = Case.random(3, 16, 16, Activation(), bias=True).held()
    ids, weights = random_routing(4, 2, 3)
    inputs = torch.randn(4, 16, requires_grad=True), ids, weights.requires_grad_()
    arguments = *inputs, *flatten(experts), "reference", False, "auto"
    results = torch.library.opcheck(torch.ops.nvfp4_tl.experts.default, arguments)
    assert set(results.values()) == {"SUCCESS"}


def test_inputs_of_the_wrong_form_are_refused():
    experts = Case.random(3, 16, 16, Activation(), bias=True).held()
    x, (ids, weights) = torch.randn(4, 16), random_routing(4, 2, 3)
    for arguments, message in [
        ((x[:, :8], ids, weights, experts), r"float32 \[4, 8\].*\[tokens, 16\]"),
        ((x.double(), ids, weights, experts), "input is float64"),
        ((x, ids.long(), weights, experts), "ids are int64"),
        ((x, ids[:3], weights[:3], experts), r"expected int32 and float32 \[4, top\]"),
        ((x, ids, weights[:, :1], experts), r"weights float32 \[4, 1\]"),
        ((x, ids, weights, experts._replace(intermediate_size=8)), "up_scale_2"),
        ((x, ids, weights, experts._replace(down_bias=x)), "down_bias"),
    ]:
        with pytest.raises(NVFP4Error, match=message):
            apply_experts(*arguments, "reference")
