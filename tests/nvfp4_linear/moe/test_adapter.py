"""An adapter gives what experts with merged weights would."""

from types import SimpleNamespace

import pytest
import torch

from nvfp4_linear.backends import choose_expert_backend
from nvfp4_linear.moe import Activation, Adapter, loop
from nvfp4_linear.moe.op import apply_experts
from tests.nvfp4_linear.moe.cases import Case, random_routing

COUNT, HIDDEN, INNER = 5, 136, 72


def merged(matrices, changes):
    sums = (matrix.dequantize() + change for matrix, change in zip(matrices, changes, strict=True))
    return [SimpleNamespace(dequantize=total.clone) for total in sums]


def adapter_of(up, down, x, ids, weights):
    """Its `down` reads the activations of absent experts too, so those must be finite."""
    own = ids.clamp(0, COUNT - 1).flatten()
    shares = (weights.flatten() * (ids.flatten() == own))[:, None]
    inputs = x.repeat_interleave(ids.shape[1], dim=0)

    def times(changes, rows):
        return torch.einsum("snk,sk->sn", changes.to(x.device)[own], rows.float())

    return Adapter(
        times(up, inputs).to(x.dtype),
        lambda hidden: (shares * times(down, hidden)).unflatten(0, ids.shape).sum(dim=1),
    )


@pytest.mark.parametrize("is_capturing", [False, True])
@pytest.mark.parametrize("activation", [Activation(), Activation("relu2", gated=False)], ids=str)
@pytest.mark.parametrize(("tokens", "top"), [(1, 1), (37, 3)])
def test_against_float64(device, tokens, top, activation, is_capturing, monkeypatch):
    """On a GPU, four roundings to 16 bits become seven, each of half a last place at most."""
    monkeypatch.setattr(loop, "_is_capturing", lambda x: is_capturing)
    dtype, place = (torch.float32, 1e-5) if device == "cpu" else (torch.bfloat16, 2**-6)
    case = Case.random(COUNT, HIDDEN, INNER, activation, bias=True)
    up = torch.randn(COUNT, activation.parts * INNER, HIDDEN) / HIDDEN**0.5
    down = torch.randn(COUNT, HIDDEN, INNER) / INNER**0.5
    ids, weights = random_routing(tokens, top, COUNT)
    ids[0, 0] = 2
    inputs = [t.to(device) for t in (torch.randn(tokens, HIDDEN).to(dtype), ids, weights)]

    backend = choose_expert_backend(torch.device(device), "auto", "a16", dtype).backend.name
    settings = backend, False, "a16", adapter_of(up, down, *inputs)
    y = apply_experts(*inputs, case.held(backend, device), *settings)
    expected = case._replace(up=merged(case.up, up), down=merged(case.down, down)).expected(*inputs)
    assert y.dtype == dtype
    assert ((y.cpu() - expected).norm(dim=1) <= place * expected.norm(dim=1)).all()
