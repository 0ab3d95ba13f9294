"""Hopper's fused steps, against their statement in PyTorch."""

import pytest
import torch

from nvfp4_linear.backends import Backend
from nvfp4_linear.backends.cuda.schedule import Plan, schedules
from nvfp4_linear.backends.cuda.selfcheck import checked_kernels
from nvfp4_linear.backends.hopper import A16, FP8
from nvfp4_linear.fusion import Fusion, Step, output_width
from nvfp4_linear.moe import Activation
from tests.nvfp4_linear.backends.cuda.cases import HOPPER, REFERENCE, Case
from tests.nvfp4_linear.moe.cases import ACTIVATIONS
from tests.nvfp4_linear.support import same_bits

pytestmark = pytest.mark.hopper
BF16 = torch.bfloat16
FUSIONS = [
    ("a16", Step.ADD),
    ("a16", Step.NORMALIZE),
    ("a16", Step.NORMALIZE | Step.ADD),
    ("a16", Step.NORMALIZE | Step.ACTIVATE),
    ("fp8", Step.ACTIVATE),
    ("fp8", Step.ADD_NORM | Step.ACTIVATE),
]
each_fusion = pytest.mark.parametrize("activations, steps", FUSIONS, ids=str)


def fusion_for(case, steps, activation=Activation()):  # noqa: B008
    tokens, rows, columns = case.problem
    width = rows if Step.ADD in steps else columns
    residual, weight = torch.randn(tokens, width).to(case.x), torch.randn(width).to(case.x)
    squares = torch.rand(tokens, -(-columns // 64), device="cuda") * 1e4
    return Fusion(steps, residual, weight, squares, 1e-5, activation)


def through(backend, case, fusion, batch_invariant=False):
    prepared = backend.prepare_for(case.weight, case.activations, Step.ACTIVATE in fusion.steps)
    settings = len(case.bias), batch_invariant, case.activations
    return backend.fused_linear(case.x, prepared, case.bias, *settings, fusion)


def assert_close(results, expected, activations):
    """A few roundings apart. With FP8, one of them can change how a value is rounded."""
    bound = 2**-4 if activations == "fp8" else 2**-6
    for found, wanted in zip(results, expected, strict=True):
        assert (found is None) == (wanted is None)
        if found is not None:
            assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
            errors = (found.float() - wanted).norm(dim=1) / wanted.float().norm(dim=1)
            assert errors.max() <= bound and errors.median() <= 2**-7


@each_fusion
def test_every_tiling_and_schedule(activations, steps):
    family = FP8 if activations == "fp8" else A16
    kernels = checked_kernels(family, 0, BF16)
    for tiling in family.costs.tilings:
        case = Case.rounding(
            2 * tiling.block_m + 3, 3 * tiling.block_n + 16, 1096, BF16, activations
        )
        fusion, (tokens, rows, _) = fusion_for(case, steps), case.problem
        expected = through(REFERENCE, case, fusion)
        prepared = family.layout.prepare(case.weight, Step.ACTIVATE in steps)
        for schedule in schedules(case.problem, tiling, 7):
            fenced = case.x.new_full((tokens + 2, output_width(rows, steps)), torch.nan)
            launch = kernels.launch(case.problem, Plan(tiling, schedule))
            results = kernels.multiply(launch, case.x, prepared, case.bias, fenced[1:-1], fusion)
            assert_close(results, expected, activations)
            assert fenced[0].isnan().all() and fenced[-1].isnan().all()


@each_fusion
@pytest.mark.parametrize("rows, columns", [(576, 1536), (4096, 8192)])
def test_a_token_depends_on_no_other(activations, steps, rows, columns, monkeypatch):
    case = Case.rounding(700, rows, columns, BF16, activations)
    fusion = fusion_for(case, steps)
    expected = through(REFERENCE, case, fusion)
    monkeypatch.setattr(Backend, "fused_linear", None)  # so the kernels must do it
    assert_close(through(HOPPER, case, fusion), expected, activations)
    case.x[0] = fusion.residual[0] = fusion.squares[0] = torch.nan
    whole = through(HOPPER, case, fusion, batch_invariant=True)
    for tokens in (1, 9, 40, 130, 699):
        few = fusion._replace(residual=fusion.residual[-tokens:], squares=fusion.squares[-tokens:])
        part = through(HOPPER, case._replace(x=case.x[-tokens:]), few, batch_invariant=True)
        assert all(a is None or same_bits(a, b[-tokens:]) for a, b in zip(part, whole, strict=True))
        assert part.y.isfinite().all() and whole.y[0].isnan().all()


@pytest.mark.parametrize("activation", [a for a in ACTIVATIONS if a.gated], ids=str)
@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
def test_every_activation_is_within_a_last_place(activation, dtype):
    case = Case.exact(50, 208, 64, dtype)
    case = case._replace(x=case.x / 64, bias=case.bias / 16)
    fusion = Fusion(Step.ACTIVATE, activation=activation)
    y, expected = (through(backend, case, fusion).y.float() for backend in (HOPPER, REFERENCE))
    assert ((y - expected).abs() <= torch.finfo(dtype).eps * expected.abs() + 1e-6).all()
