"""The grouped kernels on the GPU, and the choice of their tiles."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nvfp4_linear.backends import base, choose_expert_backend
from nvfp4_linear.backends.cuda.cost import Chip
from nvfp4_linear.backends.cuda.experts import grouped
from nvfp4_linear.backends.cuda.experts.plan import Load, Tiles, choose_tiles
from nvfp4_linear.backends.hopper import A16
from nvfp4_linear.moe import Activation
from nvfp4_linear.moe.loop import loop_over_experts
from nvfp4_linear.moe.op import apply_experts
from tests.nvfp4_linear.backends.cuda.cases import DTYPES, SETTINGS
from tests.nvfp4_linear.moe.cases import ACTIVATIONS, Case, random_routing
from tests.nvfp4_linear.support import same_bits

each_setting = pytest.mark.parametrize("backend, activations", SETTINGS)


def routings(tokens, top, count):
    ids, weights = random_routing(tokens, top, count)
    yield ids, weights
    yield (torch.rand(tokens, top) ** 6 * count).int(), weights  # skewed
    yield torch.full_like(ids, count - 1), weights
    yield torch.full_like(ids, -1), weights


def assert_matches_the_loop(case, x, routing, backend, activations):
    """The loop uses the dense kernels, which test_kernel.py holds to the reference's bits.

    Unsplit, both add each product in one order. They differ by last places of the activation and
    of the result; with FP4, such a place now and then moves a code, so the measure is the norm.
    """
    arguments = (
        x,
        *(tensor.cuda() for tensor in routing),
        case.held(backend.name, "cuda", activations),
    )
    y = backend.experts(*arguments, True, activations).float()
    expected = loop_over_experts(*arguments, backend, True, activations).float()
    assert (y - expected).norm() <= torch.finfo(x.dtype).eps * expected.norm()


@each_setting
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("count, top, hidden, inner", [(6, 2, 200, 72), (512, 10, 64, 16)])
def test_any_routing(count, top, hidden, inner, dtype, backend, activations):
    case = Case.random(count, hidden, inner, Activation(), bias=True)
    for tokens in (1, 37, 1100) if count < 512 else (900,):
        x = torch.randn(tokens, hidden, device="cuda", dtype=dtype)
        for routing in routings(tokens, top, count):
            assert_matches_the_loop(case, x, routing, backend, activations)


@pytest.mark.nvidia
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
@pytest.mark.parametrize("dtype", [*DTYPES, torch.float32], ids=str)
def test_every_activation_against_float64(activation, dtype, monkeypatch):
    """Four roundings to 16 bits lie between x and y, each of half a last place at most."""
    monkeypatch.setattr(base, "loop_over_experts", None)
    backend = choose_expert_backend(torch.device("cuda"), "auto", "a16", dtype).backend
    case = Case.random(5, 264, 1040, activation, bias=True)
    x, routing = torch.randn(50, 264).bfloat16(), random_routing(50, 3, 5)
    arguments = x.to("cuda", dtype), *(tensor.cuda() for tensor in routing)
    y = apply_experts(*arguments, case.held(backend.name, "cuda"), backend.name, False, "a16")
    expected, place = case.expected(x, *routing), 2**-10 if dtype == torch.float16 else 2**-7
    assert y.dtype == dtype
    assert ((y.cpu() - expected).norm(dim=1) <= place * expected.norm(dim=1)).all()


@each_setting
def test_every_tiling_serves_experts(backend, activations, monkeypatch):
    case, routing = Case.random(4, 328, 136, Activation()), random_routing(300, 2, 4)
    arguments = torch.randn(300, 328).bfloat16().cuda(), *(t.cuda() for t in routing)
    arguments += (case.held(backend.name, "cuda", activations),)
    expected = loop_over_experts(*arguments, backend, False, activations).float()
    tilings = backend.choose_family(300, False, activations).costs.tilings
    for tiles in (Tiles(n, [t, t]) for t in tilings for n in (t.block_m, min(t.block_m, 16))):
        monkeypatch.setattr(grouped, "choose_tiles", lambda *_, tiles=tiles: tiles)
        grouped._plan.cache_clear()
        error = (backend.experts(*arguments, False, activations) - expected).norm()
        assert error <= 2**-7 * expected.norm(), tiles
    grouped._plan.cache_clear()


@each_setting
def test_a_graph_follows_the_routing_and_a_token_depends_on_no_other(backend, activations):
    case = Case.random(16, 128, 64, Activation())
    settings = case.held(backend.name, "cuda", activations), True, activations
    x = torch.randn(200, 128, device="cuda", dtype=torch.bfloat16)
    x[0] = torch.nan
    ids, weights = (tensor.cuda() for tensor in random_routing(200, 4, 16))
    backend.experts(x, ids, weights, *settings)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = backend.experts(x, ids, weights, *settings)
    for tokens in (1, 20, 199):
        ids.random_(16)
        graph.replay()
        part = backend.experts(x[-tokens:], ids[-tokens:], weights[-tokens:], *settings)
        assert same_bits(part, y[-tokens:]) and part.isfinite().all() and y[0].isnan().all()


@given(st.lists(st.integers(0, 600), min_size=1, max_size=20), st.sampled_from([8, 16, 96, 256]))
def test_there_is_room_for_the_tiles_of_any_routing(counts, tile_tokens):
    tiles = sum(-(-count // tile_tokens) for count in counts)
    assert tiles <= Load(sum(counts), len(counts)).most_tiles(tile_tokens)


@pytest.mark.parametrize("routes, least, most", [(8, 8, 16), (4096, 32, 96), (131072, 128, 256)])
def test_tiles_grow_with_the_load(routes, least, most):
    shapes = [(1536, 2048), (2048, 768)]
    tokens, (up, down) = choose_tiles(
        A16.costs, Chip(132, 50 << 20, 3352), Load(routes, 128), shapes, False
    )
    assert least <= tokens <= min(most, up.block_m, down.block_m)
