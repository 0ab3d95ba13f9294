"""Schedules, walked as their docstring says, and the choice between them."""

from collections import defaultdict
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nvfp4_linear.backends.cuda.cost import Chip
from nvfp4_linear.backends.cuda.schedule import MAX_SPLITS, Plan, Problem, schedules
from nvfp4_linear.backends.hopper import A16
from tests.nvfp4_linear.backends.cuda.cases import FAMILIES

problems = st.builds(Problem, st.integers(1, 3000), st.integers(1, 9000), st.integers(1, 30000))
sm_counts = st.sampled_from([1, 7, 16, 78, 114, 132])
MODELS = [family.costs for family, _ in FAMILIES.values()]
TILINGS = [tiling for model in MODELS for tiling in model.tilings]
H100 = Chip(sms=132, l2_bytes=50 << 20, bandwidth=3352)


@settings(max_examples=200)
@given(problems, st.sampled_from(TILINGS), sm_counts)
def test_every_k_tile_of_every_tile_has_one_worker(problem, tiling, sms):
    tiles, steps = problem.tiles(tiling), problem.k_tiles(tiling)
    for workers, split_tiles, span, share in schedules(problem, tiling, sms):
        assert 1 <= workers <= sms and split_tiles <= tiles and 1 <= span <= steps
        sharers = defaultdict(set)
        for place in range(split_tiles * span):
            sharers[place // span].add(place // share)
        assert all(max(group) < workers for group in sharers.values())
        assert all(len(group) <= MAX_SPLITS for group in sharers.values())


@given(problems, st.sampled_from(TILINGS))
def test_evened_tiles_are_as_many_and_no_wider(problem, tiling):
    tokens = problem.tile_tokens(tiling)
    assert 1 <= tokens <= tiling.block_m and tokens < problem.tokens + tiling.token_unit
    assert tokens % tiling.token_unit == 0
    assert -(-problem.tokens // tokens) == problem.token_tiles(tiling)


@given(problems, sm_counts, st.sampled_from(MODELS))
def test_a_chosen_plan_is_one_of_the_problems_own(problem, sms, model):
    tiling, schedule = model.choose_plan(problem, H100._replace(sms=sms), False)
    assert schedule in schedules(problem, tiling, sms)


@pytest.mark.parametrize("model", MODELS)
def test_so_is_that_of_a_batch_that_just_fills_its_tiles(model):
    """A plan for one token more would split tiles that are not there."""
    widths = {tiling.block_m for tiling in model.tilings}
    for tokens in {width * tiles for width in widths for tiles in range(1, 22)}:
        problem = Problem(tokens, 256, 28672)
        tiling, schedule = model.choose_plan(problem, H100, False)
        assert schedule in schedules(problem, tiling, H100.sms), tokens


@given(problems, sm_counts, st.sampled_from(MODELS))
def test_a_batch_invariant_plan_never_splits_a_sum(problem, sms, model):
    tiling, schedule = model.choose_plan(problem, H100._replace(sms=sms), True)
    assert (tiling.k_groups, schedule.split_tiles) == (1, 0)


@given(problems, st.sampled_from(list(A16.costs.tilings)))
def test_every_split_is_charged_for_collecting_partial_sums(problem, tiling):
    """So is one whose workers each take more than a tile."""
    free = replace(A16.costs, rates=A16.costs.rates._replace(collect=0))
    for plan in (Plan(tiling, schedule) for schedule in schedules(problem, tiling, H100.sms)):
        charged, uncharged = (model.nanoseconds(problem, plan, H100) for model in (A16.costs, free))
        assert (charged > uncharged) == (plan.schedule.split_tiles > 0)


def test_a_narrow_layer_is_spread_over_the_gpu():
    assert A16.costs.choose_plan(Problem(1, 1024, 16384), H100, False).schedule.workers > 60


def test_the_tiles_of_a_long_prefill_pass_the_same_columns_together():
    """Out of step, each would read its own copy of an X that is far larger than L2."""
    for tokens in range(2048, 16384, 1000):
        _, schedule = A16.costs.choose_plan(Problem(tokens, 4096, 14336), H100, False)
        assert schedule.span % schedule.share == 0, tokens


@pytest.mark.parametrize(
    "kilohertz, bits, is_integrated, published",
    [(2_619_000, 5120, 0, 3350), (14_001_000, 512, 0, 1792), (8_533_000, 256, 1, 273)],
    ids=["H100", "RTX 5090", "DGX Spark"],
)
def test_the_bandwidth_is_the_devices_own(monkeypatch, kilohertz, bits, is_integrated, published):
    gpu = SimpleNamespace(multi_processor_count=48, L2_cache_size=24 << 20)
    gpu.memory_clock_rate, gpu.memory_bus_width, gpu.is_integrated = kilohertz, bits, is_integrated
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    assert Chip.of(0).bandwidth == pytest.approx(published, rel=0.01)
