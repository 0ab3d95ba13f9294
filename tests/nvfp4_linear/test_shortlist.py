"""The head's second pass, on the reference backend and on a GPU's."""

import pytest
import torch

from nvfp4_linear import NVFP4Error, fused_ops
from nvfp4_linear.backends import choose_backend
from nvfp4_linear.shortlist import SHORTLIST


def rescored(rough, x, weight, bias):
    logits = rough.clone()
    fused_ops.rescore(logits, x, weight, bias, choose_backend(x.device).backend.name)
    return logits


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("rows, columns", [(64, 8), (4104, 576), (151936, 64), (1001, 33)])
@pytest.mark.parametrize("has_bias", [False, True])
def test_the_best_are_exact_and_most_others_untouched(rows, columns, has_bias, dtype, device):
    x, weight = (torch.randint(-2, 3, (n, columns), device=device).to(dtype) for n in (5, rows))
    bias = torch.randint(-2, 3, (rows,), device=device).to(dtype) if has_bias else None
    exact = (x.float() @ weight.float().T + (bias if has_bias else 0)).to(dtype)
    rough = (torch.randn(5, rows, device=device) + 300).to(dtype)  # never what is exact
    rough[1] *= -1
    rough[2, :300] += 50  # common tokens are neighbours
    logits = rescored(rough, x, weight, bias)

    cutoff = rough.topk(min(SHORTLIST, rows)).values[:, -1:]
    assert (logits == exact)[rough > cutoff].all()
    assert ((logits == exact) | (logits == rough)).all()
    assert ((logits != rough).sum(dim=1) <= 4 * SHORTLIST).all() or rows < 8192


def test_a_token_of_nan_or_of_ties_costs_the_others_nothing(device):
    x, weight, rough = (
        torch.randn(shape, device=device).bfloat16() for shape in ((3, 64), (9000, 64), (3, 9000))
    )
    clean = rescored(rough, x, weight, None)
    rough[0], x[0], rough[1] = torch.nan, torch.nan, -1
    logits = rescored(rough, x, weight, None)
    assert logits[0].isnan().all() and logits[2].equal(clean[2])
    assert (logits[1] != -1).sum() <= SHORTLIST


def test_a_head_of_another_size_is_refused():
    with pytest.raises(NVFP4Error, match=r"the head float32 \[9, 8\]"):
        rescored(torch.zeros(2, 8), torch.zeros(2, 8), torch.zeros(9, 8), None)
