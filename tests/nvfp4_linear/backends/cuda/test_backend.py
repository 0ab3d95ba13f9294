"""The Hopper backend as the custom op calls it."""

import pytest
import torch

from nvfp4_linear import NVFP4Error
from nvfp4_linear.backends import Prepared, choose_backend
from nvfp4_linear.backends.hopper import launch
from nvfp4_linear.backends.hopper.cost import choose_plan
from tests.nvfp4_linear.backends.hopper.cases import DTYPES, HOPPER, REFERENCE, Case, random_weight
from tests.nvfp4_linear.support import same_bits

on_gpu = pytest.mark.hopper
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def test_a_cpu_is_told_why_it_cannot_run():
    with pytest.raises(NVFP4Error, match="hopper needs an NVIDIA GPU"):
        choose_backend(torch.device("cpu"), "hopper")


def test_another_layout_is_refused():
    weight = random_weight(64, 128, "cpu")
    with pytest.raises(NVFP4Error, match=r"holds a 64 x 128 matrix as \[1, 2, 576\]"):
        HOPPER.restore(REFERENCE.prepare(weight), 64, 128)
    with pytest.raises(NVFP4Error, match=r"global scale \[3\]"):
        HOPPER.restore(Prepared(*HOPPER.prepare(weight)[:2], torch.ones(3)), 64, 128)


@on_gpu
@each_dtype
@pytest.mark.parametrize("rows", [1, 160, 4304])
@pytest.mark.parametrize("columns", [5, 72, 576, 1376, 2880])
def test_odd_shapes(rows, columns, dtype):
    for tokens in (1, 3, 24, 100, 257, 700):
        case = Case.exact(tokens, rows, columns, dtype)
        assert torch.equal(case.through(HOPPER), case.through(REFERENCE)), tokens


@on_gpu
def test_an_output_of_more_than_two_billion_elements():
    case = Case.exact(40000, 57344, 64, torch.bfloat16)
    last = case._replace(x=case.x[-300:])
    assert torch.equal(case.through(HOPPER)[-300:], last.through(REFERENCE))


@on_gpu
def test_an_input_that_starts_off_a_16_byte_boundary():
    case = Case.exact(5, 64, 64, torch.bfloat16)
    shifted = torch.cat([case.x[0, :1], case.x.flatten()])[1:].view(5, 64)
    assert torch.equal(case._replace(x=shifted).through(HOPPER), case.through(REFERENCE))


@on_gpu
@each_dtype
@pytest.mark.parametrize("rows, columns", [(1024, 4096), (6144, 1344), (28672, 512)])
def test_batch_invariant_rows_have_the_same_bits_in_any_batch(rows, columns, dtype):
    case = Case.rounding(3000, rows, columns, dtype)
    whole = case.through(HOPPER, batch_invariant=True)
    for tokens in (1, 8, 17, 33, 64, 90, 128, 190, 256, 700, 2048):
        part = case._replace(x=case.x[-tokens:]).through(HOPPER, batch_invariant=True)
        assert same_bits(part, whole[-tokens:]), tokens


@on_gpu
def test_shared_tiles_on_many_streams_and_in_concurrent_graphs():
    cases = [Case.exact(16, 1024, 8192, torch.bfloat16) for _ in range(4)]
    assert choose_plan(cases[0].problem, 132, 50 << 20, False).schedule.shared_tiles
    HOPPER.warm_up(torch.device("cuda"), torch.bfloat16)
    runs = []
    for case in cases:
        arguments = case.x, HOPPER.prepare(case.weight), case.bias, 1024, False
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            outputs = [HOPPER.linear(*arguments) for _ in range(8)]
        runs.append((torch.cuda.Stream(), graph, arguments, outputs))

    for _ in range(10):
        for case in cases:
            case.x.random_(-2, 3)
        torch.cuda.synchronize()
        for stream, graph, arguments, outputs in runs:
            with torch.cuda.stream(stream):
                graph.replay()
                outputs[8:] = [HOPPER.linear(*arguments)]
        torch.cuda.synchronize()
        for case, (*_, outputs) in zip(cases, runs, strict=True):
            expected = case.through(REFERENCE)
            assert all(torch.equal(y, expected) for y in outputs)


@on_gpu
@pytest.mark.parametrize("tokens", [1, 40, 300])
def test_a_chain_of_layers_waits_for_each_input(tokens):
    """Each kernel starts before the last has ended, and must not read its output early."""
    case = Case.rounding(tokens, 2048, 2048, torch.bfloat16)
    bricks, nothing, scale = HOPPER.prepare(case.weight)
    prepared = Prepared(bricks, nothing, scale / 180)

    def chain(after_each):
        x = case.x
        for _ in range(12):
            x = HOPPER.linear(x, prepared, None, 2048, False)
            after_each()
        return x

    expected = chain(torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = chain(lambda: None)
    for _ in range(10):
        graph.replay()
        assert y.isfinite().all() and same_bits(y, expected)


@on_gpu
def test_nothing_is_compiled_or_loaded_after_warm_up(monkeypatch):
    HOPPER.warm_up(torch.device("cuda"), torch.float32)
    monkeypatch.setattr(launch, "load_kernels", lambda specs: pytest.fail("a late compile"))
    for tokens in (1, 77, 1234):
        case = Case.exact(tokens, 328, 200, torch.bfloat16)
        assert torch.equal(case.through(HOPPER), case.through(REFERENCE))
