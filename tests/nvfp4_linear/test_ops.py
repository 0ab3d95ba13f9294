"""The custom ops under PyTorch's compilers and CUDA graphs."""

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx

from nvfp4_linear import ops
from tests.nvfp4_linear.support import DTYPES, random_layer, same_bits


@pytest.fixture(autouse=True)
def _forget_compiled_code():
    torch.compiler.reset()


def prepared(layer):
    return layer.weight, layer.weight_scale, layer.weight_scale_2


@pytest.mark.parametrize(
    ("dtype", "leading", "bias"),
    [
        (torch.bfloat16, (5,), True),
        (torch.float16, (2, 3), False),
        (torch.float32, (), True),
        (torch.bfloat16, (0,), True),
    ],
)
def test_linear_passes_opcheck(device, dtype, leading, bias):
    layer = random_layer(72, 24, device, dtype, bias)
    x = torch.randn(*leading, 72, device=device, dtype=dtype, requires_grad=True)
    arguments = x, *prepared(layer), layer.bias, 24, layer.backend
    assert set(torch.library.opcheck(ops.linear, arguments).values()) == {"SUCCESS"}


def test_dequantize_passes_opcheck(device):
    layer = random_layer(72, 24, device)
    arguments = *prepared(layer), 24, 72, layer.backend
    assert set(torch.library.opcheck(ops.dequantize, arguments).values()) == {"SUCCESS"}


def test_one_compiled_graph_serves_every_token_count(device):
    layers = random_layer(72, 40, device), nn.ReLU(), random_layer(40, 24, device, bias=False)
    model = nn.Sequential(*layers)
    compiler = CompileCounterWithBackend("inductor")
    compiled = torch.compile(model, backend=compiler, fullgraph=True)
    with torch.no_grad():
        for tokens in (7, 2, 16, 129, 300):
            x = torch.randn(tokens, 72, device=device, dtype=torch.bfloat16)
            torch._dynamo.mark_dynamic(x, 0)
            assert same_bits(compiled(x), model(x))
    assert compiler.frame_count == 1


def test_a_compiled_layer_has_the_same_gradient(device):
    layer = random_layer(72, 24, device)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    x = torch.randn(2, 3, 72, device=device, dtype=torch.bfloat16, requires_grad=True)
    grad_y = torch.eye(6, 24, device=device, dtype=x.dtype).view(2, 3, 24)  # makes every sum exact
    eager, traced = (torch.autograd.grad(f(x), (x, layer.bias), grad_y) for f in (layer, compiled))
    torch.testing.assert_close(traced, eager, rtol=0, atol=0)


@pytest.mark.hopper
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("tokens", [4, 200])
@torch.no_grad()
def test_a_cuda_graph_follows_new_input_and_new_weights(dtype, tokens):
    layer = random_layer(584, 160, "cuda", dtype)
    x = torch.randn(tokens, 584, device="cuda", dtype=dtype)
    layer(x)  # loads the kernel
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(x)

    layer.load_state_dict(random_layer(584, 160, "cuda", dtype).state_dict())
    expected = layer(x.normal_())
    x[-1] = torch.nan  # a padding row
    graph.replay()
    assert same_bits(y[:-1], expected[:-1])


def test_tracers_and_modes_see_the_op(device):
    """A plain eager call goes round the dispatcher; nothing that records operators may miss it."""
    layer = random_layer(64, 8, device, bias=False)
    x, other = torch.randn(2, 3, 64, device=device, dtype=torch.bfloat16)
    assert ops.choose_linear(x, layer.weight, None) is not ops.linear
    for trace in (
        lambda: make_fx(layer)(x),
        lambda: torch.export.export(layer, (x,)).module(),
        lambda: torch.jit.trace(layer, x),
    ):
        traced = trace()
        assert "nvfp4_tl" in traced.code
        assert torch.equal(traced(other), layer(other))
    assert torch.equal(torch.vmap(layer)(x[None]), layer(x)[None])
    assert layer.to("meta")(x.to("meta")).shape == (3, 8)
