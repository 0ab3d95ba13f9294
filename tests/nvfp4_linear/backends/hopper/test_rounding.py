"""A large batch's last tokens are rounded to FP8 by the multiply itself."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nvfp4_linear.backends.cuda.cost import Chip
from nvfp4_linear.backends.cuda.schedule import Plan, Problem, late_tokens, schedules
from nvfp4_linear.backends.cuda.selfcheck import checked_kernels
from nvfp4_linear.backends.hopper import A16, FP8
from tests.nvfp4_linear.backends.cuda.cases import (
    DTYPES,
    HOPPER,
    REFERENCE,
    Case,
    awkward_tokens,
    random_weight,
)
from tests.nvfp4_linear.support import same_bits

WIDE = [tiling for tiling in FP8.costs.tilings if tiling.rounds_tokens]
H100 = Chip(sms=132, l2_bytes=50 << 20, bandwidth=3352)


@given(
    st.builds(Problem, st.integers(1, 20000), st.integers(1, 30000), st.just(4096)),
    st.sampled_from([*A16.costs.tilings, *FP8.costs.tilings, *WIDE * 8]),
)
def test_the_quantizer_keeps_the_first_band_and_all_that_the_kernel_cannot_round(problem, tiling):
    band = min(tiling.band_tiles * problem.tile_tokens(tiling), problem.tokens)
    for schedule in schedules(problem, tiling, H100.sms):
        late = late_tokens(problem, Plan(tiling, schedule))
        assert 0 <= late <= (problem.tokens - band) * tiling.rounds_tokens


def test_more_rows_leave_time_to_round_more():
    problems = [Problem(8192, rows, 4096) for rows in (1024, 4096, 16384)]
    few, more, most = (late_tokens(p, FP8.costs.choose_plan(p, H100, False)) for p in problems)
    assert 0 < few < more < most and most > 7000


@pytest.mark.hopper
@pytest.mark.parametrize("tiling", WIDE, ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("columns", [8, 1024, 2120])
def test_a_token_has_the_same_bits_whichever_kernel_rounds_it(columns, dtype, tiling):
    kernels, tokens = checked_kernels(FP8, 0, dtype), awkward_tokens(columns, dtype).cuda()
    problem = Problem(len(tokens), 264, columns)
    weight = FP8.layout.prepare(random_weight(264, columns, "cuda"))

    def multiply(x, schedule, late):
        launch = kernels.launch(problem, Plan(tiling, schedule))._replace(late_tokens=late)
        return kernels.multiply(launch, x, weight, None, x.new_empty(len(x), 264)).y

    for schedule in *schedules(problem, tiling, 2), *schedules(problem, tiling, 32):
        for late in 1, 300, len(tokens) - 1:
            x = tokens[torch.randperm(len(tokens))]  # so no scratch memory has the answer
            assert same_bits(multiply(x, schedule, late), multiply(x, schedule, 0))


@pytest.mark.hopper
def test_graphs_that_compete_for_the_sms_each_round_their_own():
    """Neither has all its blocks running, so none may wait for another block's tokens."""
    problem, runs = Problem(4096, 8192, 1024), []
    assert late_tokens(problem, FP8.costs.choose_plan(problem, Chip.of(0), False))
    HOPPER.warm_up(torch.device("cuda"), torch.bfloat16, "fp8")
    for case in (Case.exact(*problem, torch.bfloat16, "fp8") for _ in range(3)):
        weight = HOPPER.prepare_for(case.weight, "fp8")
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            outputs = [HOPPER.linear(case.x, weight, case.bias, 8192, False, "fp8") for _ in "abc"]
        runs.append((case, weight, torch.cuda.Stream(), graph, outputs))

    for _ in range(5):
        for case, *_ in runs:
            case.x.copy_(case.x[torch.randperm(problem.tokens)])
        torch.cuda.synchronize()
        for _, _, stream, graph, _ in runs:
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        for case, *_, outputs in runs:
            expected = case.through(REFERENCE)
            assert all(torch.equal(y, expected) for y in outputs)
