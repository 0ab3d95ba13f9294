"""The NVIDIA backends as the custom op calls them."""

import pytest
import torch

from nvfp4_linear import NVFP4Error
from nvfp4_linear.backends import Prepared, choose_backend
from nvfp4_linear.backends.cuda import launch
from nvfp4_linear.backends.cuda.cost import Chip
from tests.nvfp4_linear.backends.cuda.cases import (
    DTYPES,
    HOPPER,
    REFERENCE,
    SETTINGS,
    SM120,
    Case,
    random_weight,
)
from tests.nvfp4_linear.support import same_bits

each_setting = pytest.mark.parametrize("backend, activations", SETTINGS)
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


@each_setting
@each_dtype
@pytest.mark.parametrize("rows", [1, 160, 4304])
@pytest.mark.parametrize("columns", [5, 72, 576, 1376, 2880])
def test_odd_shapes(rows, columns, dtype, backend, activations):
    for tokens in (1, 3, 24, 100, 257, 700):
        case = Case.exact(tokens, rows, columns, dtype, activations)
        for batch_invariant in (False, True):
            y = case.through(backend, batch_invariant)
            assert torch.equal(y, case.through(REFERENCE)), (tokens, batch_invariant)


@each_setting
def test_an_output_of_more_than_two_billion_elements(backend, activations):
    case = Case.exact(40000, 57344, 64, torch.bfloat16, activations)
    last = case._replace(x=case.x[-300:])
    assert torch.equal(case.through(backend)[-300:], last.through(REFERENCE))


@each_setting
def test_an_input_that_starts_off_a_16_byte_boundary(backend, activations):
    case = Case.exact(5, 64, 64, torch.bfloat16, activations)
    shifted = torch.cat([case.x[0, :1], case.x.flatten()])[1:].view(5, 64)
    assert torch.equal(case._replace(x=shifted).through(backend), case.through(REFERENCE))


@each_setting
@each_dtype
@pytest.mark.parametrize("rows, columns", [(1024, 4096), (6144, 1344), (28672, 512)])
def test_batch_invariant_rows_have_the_same_bits_in_any_batch(
    rows, columns, dtype, backend, activations
):
    case = Case.rounding(3000, rows, columns, dtype, activations)
    whole = case.through(backend, batch_invariant=True)
    for tokens in (1, 8, 17, 33, 64, 90, 128, 190, 256, 700, 2048):
        part = case._replace(x=case.x[-tokens:]).through(backend, batch_invariant=True)
        assert same_bits(part, whole[-tokens:]), tokens


@each_setting
def test_shared_tiles_on_many_streams_and_in_concurrent_graphs(backend, activations):
    cases = [Case.exact(16, 1024, 8192, torch.bfloat16, activations) for _ in range(4)]
    family = backend.choose_family(16, False, activations)
    assert family.costs.choose_plan(cases[0].problem, Chip.of(0), False).schedule.split_tiles
    backend.warm_up(torch.device("cuda"), torch.bfloat16, activations)
    runs = []
    for case in cases:
        arguments = (
            case.x,
            backend.prepare_for(case.weight, activations),
            case.bias,
            1024,
            False,
            activations,
        )
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            outputs = [backend.linear(*arguments) for _ in range(8)]
        runs.append((torch.cuda.Stream(), graph, arguments, outputs))

    for _ in range(10):
        for case in cases:
            case.x.copy_(Case.exact(*case.problem, torch.bfloat16, activations).x)
        torch.cuda.synchronize()
        for stream, graph, arguments, outputs in runs:
            with torch.cuda.stream(stream):
                graph.replay()
                outputs[8:] = [backend.linear(*arguments)]
        torch.cuda.synchronize()
        for case, (*_, outputs) in zip(cases, runs, strict=True):
            expected = case.through(REFERENCE)
            assert all(torch.equal(y, expected) for y in outputs)


@each_setting
@pytest.mark.parametrize("tokens", [1, 40, 300, 2000])
def test_a_chain_of_layers_waits_for_each_input(tokens, backend, activations):
    """Each kernel starts before the last has ended, and must not read its output early."""
    case = Case.rounding(tokens, 2048, 2048, torch.bfloat16)
    atoms, exponents, scale = backend.prepare_for(case.weight, activations)
    prepared = Prepared(atoms, exponents, scale / 180)

    def chain(after_each):
        x = case.x
        for _ in range(12):
            x = backend.linear(x, prepared, None, 2048, False, activations)
            after_each()
        return x

    expected = chain(torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = chain(lambda: None)
    for _ in range(10):
        graph.replay()
        assert y.isfinite().all() and same_bits(y, expected)


@each_setting
def test_nothing_is_compiled_or_loaded_after_warm_up(monkeypatch, backend, activations):
    backend.warm_up(torch.device("cuda"), torch.float32, activations)
    monkeypatch.setattr(launch, "load_kernels", lambda specs: pytest.fail("a late compile"))
    for tokens in (1, 77, 1234):
        case = Case.exact(tokens, 328, 200, torch.bfloat16, activations)
        assert torch.equal(case.through(backend), case.through(REFERENCE))


@pytest.mark.nvidia(9, 12)
@pytest.mark.parametrize(
    "setting, tokens, batch_invariant, precision",
    [
        ("auto", 32, False, "a16"),
        ("auto", 33, False, "fp4"),
        ("auto", 1, True, "fp4"),
        ("fp4", 1, False, "fp4"),
        ("a16", 300, False, "a16"),
        ("auto-search", 32, False, "a16"),
        ("auto-search", 33, False, "fp4-search"),
    ],
)
def test_sm120_has_both_precisions_from_one_copy(setting, tokens, batch_invariant, precision):
    case = Case.rounding(tokens, 200, 328, torch.bfloat16, setting)
    y = case.through(SM120, batch_invariant).float()
    errors = {
        name: (y - case._replace(activations=name).through(REFERENCE)).norm() / y.norm()
        for name in ("a16", "fp4", "fp4-search")
    }
    assert errors.pop(precision) < 2**-8 < min(errors.values())
