"""The kernels' source on the CPU: their layouts, loads, pipeline and epilogue. Needs no GPU.

Set NVFP4_TL_EVERY_KERNEL=1 to run every tiling in both types, which takes minutes.
"""

import platform

import pytest
import torch

from nvfp4_linear.backends import mma, sm120
from nvfp4_linear.backends.cuda.launch import Routing
from nvfp4_linear.backends.cuda.schedule import Plan, Problem, Schedule, ceildiv
from nvfp4_linear.backends.mma.tiling import A16_TILINGS
from nvfp4_linear.backends.reference import rounded_weight
from nvfp4_linear.backends.selfcheck import Trial, judge
from tests.nvfp4_linear.backends.cuda.cases import assert_rounds, awkward_tokens, random_weight
from tests.nvfp4_linear.backends.cuda.machine_code import TESTS_EVERY_KERNEL
from tests.nvfp4_linear.backends.mma.lanes import load_on_cpu

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64's float16")

CPU, BF16, FP16 = torch.device("cpu"), torch.bfloat16, torch.float16
FAMILIES = {"a16": mma.A16, "fp8": mma.FP8, "sm120": sm120.A16}
EVERY_KERNEL = [
    pytest.param(family, tiling, dtype, id=f"{name}-{tiling}-{dtype}")
    for name, family in FAMILIES.items()
    for tiling in family.costs.tilings
    for dtype in (BF16, FP16)
]
# Each decoder; consumers that load for themselves; K groups, added in one round and in several.
NARROW_FP8 = next(iter(mma.FP8.costs.tilings))
FEW_KERNELS = [
    pytest.param(mma.A16, next(t for t in A16_TILINGS if not t.has_producers), FP16, id="a16"),
    pytest.param(mma.FP8, NARROW_FP8, FP16, id="fp8"),
    pytest.param(
        sm120.A16, next(t for t in A16_TILINGS if t.reduction_rounds > 1), BF16, id="sm120"
    ),
]
KERNELS = EVERY_KERNEL if TESTS_EVERY_KERNEL else FEW_KERNELS


def multiply(kernels, problem, plan, x, prepared, bias=None, routing=None):
    y = x.new_full((problem.tokens, problem.rows), torch.nan)
    launch = kernels.launch(problem, plan, tile_tokens=8 if routing else 0)
    return kernels.multiply(launch, x, prepared, bias, y, routing=routing).y


@pytest.mark.parametrize("family, tiling, dtype", KERNELS)
def test_products(family, tiling, dtype, tmp_path, monkeypatch):
    kernels = load_on_cpu(family, tiling, dtype, tmp_path, monkeypatch)

    # Ragged each way, and round the pipeline. Two workers cut one tile, and one takes a second.
    columns = (tiling.stages + 1) * tiling.block_k - 56
    problem = Problem(tiling.block_m - 3, tiling.block_n + 24, columns)
    trial, k_tiles = Trial.of(problem, CPU, dtype, family.activations), problem.k_tiles(tiling)
    plan = Plan(tiling, Schedule(2, 1, k_tiles, ceildiv(k_tiles, 2)))
    prepared = family.layout.prepare(trial.weight)
    trial.judge("split", multiply(kernels, problem, plan, trial.x, prepared, trial.bias))

    # Two tiles of 8 tokens, the first for the second of two experts.
    plan, trial = Plan(tiling, Schedule(1)), Trial.of((16, 64, 72), CPU, dtype, family.activations)
    operands = trial.x, family.layout.prepare(trial.weight), trial.bias
    y = multiply(
        kernels, Problem(16, 32, 72), plan, *operands, Routing(torch.tensor([2, 1, 0]).int())
    )
    judge("experts", y, torch.cat([trial.expected[:8, 32:], trial.expected[8:, :32]]))

    # Any scale with any code, one column at a time, is exact.
    weight, x = random_weight(64, 64, "cpu"), torch.eye(64, dtype=dtype) * 7
    y = multiply(kernels, Problem(64, 64, 64), plan, x, family.layout.prepare(weight))
    assert torch.equal(y, (7 * rounded_weight(weight, family.activations).T).to(dtype))


def test_tokens_are_rounded_as_the_reference_does(tmp_path, monkeypatch):
    kernels = load_on_cpu(mma.FP8, NARROW_FP8, FP16, tmp_path, monkeypatch)
    every = awkward_tokens(4112, FP16)
    assert_rounds(kernels, torch.cat([every[:500:50], every[500:508]]))
