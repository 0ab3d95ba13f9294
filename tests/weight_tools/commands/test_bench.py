import json

import pytest
import torch

from nvfp4_linear import NVFP4Error
from weight_tools.commands.bench import plot
from weight_tools.gpu import serving, timing
from weight_tools.gpu.contenders import CUBLAS, OURS, OURS_FP8, W8A8
from weight_tools.gpu.isolation import Outcome
from weight_tools.gpu.shapes import Shape, model_shapes
from weight_tools.gpu.timing import Measurement, check, speed_ups

QWEN3_4B = {
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
MEASUREMENTS = [
    Measurement(Shape(1000, 2000), 16, {OURS: 2.0, CUBLAS: 16.0}),
    Measurement(Shape(64, 64), 16, {OURS: 1.0, CUBLAS: 2.0}),
]


def folder_with(config, folder):
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


@pytest.mark.parametrize("config", [QWEN3_4B, {"text_config": QWEN3_4B}])
def test_a_models_shapes_are_its_fused_layers(config, work):
    expected = [(6144, 2560), (2560, 4096), (19456, 2560), (2560, 9728)]
    assert model_shapes(folder_with(config, work)) == expected


@pytest.mark.parametrize("change", [{"hidden_size": "wide"}, {"num_experts": 128}])
def test_a_model_whose_shapes_are_unknown_is_refused(change, work):
    with pytest.raises(NVFP4Error, match=f"{next(iter(change))}.*--shapes"):
        model_shapes(folder_with(QWEN3_4B | change, work))


@pytest.mark.parametrize(
    "option, value",
    [
        ("--shapes", "4096"),
        ("--shapes", "0x64"),
        ("--shapes", ""),
        ("--tokens", "1,,2"),
        ("--tokens", "-3"),
        ("--plot", "speed.txt"),
        ("--plot", "missing/speed.png"),
    ],
)
def test_bad_options_are_refused_by_name(option, value, run):
    result = run("bench", f"{option}={value}")
    assert result.status == 1 and result.stderr.startswith(f"error: {option} is")


@pytest.mark.parametrize(
    "options, cause",
    [
        (["--serving"], "takes a MODEL"),
        (["model", "--settings", "{}"], "needs --serving"),
        (["model", "--serving", "--settings", "fuse"], "--settings is 'fuse'"),
        (["model", "--serving", "--settings", "[]"], "expected JSON"),
    ],
)
def test_serving_refuses_what_it_cannot_use(options, cause, run):
    result = run("bench", *options)
    assert result.status == 1 and cause in result.stderr


def test_serving_reports_each_engine_even_if_one_fails(run, work, monkeypatch):
    def engine(_, config, name, settings, seconds):
        assert config == QWEN3_4B
        if name == serving.FP8:
            return Outcome(failure="it ran out of memory.")
        return Outcome({str(load): 100.0 + 50 * len(settings or {}) for load in serving.LOADS})

    monkeypatch.setattr(serving, "isolated", engine)
    monkeypatch.setattr(serving, "package_version", lambda _: "installed")
    monkeypatch.setattr(timing, "describe_machine", lambda *_: {"gpu": "a GPU"})
    folder = folder_with(QWEN3_4B | {"quantization_config": {}}, work)
    result = run("bench", folder, "--serving", "--settings", '{"head": "shortlist"}', "--json")
    assert "150 (1.50)  nvfp4_tl head=shortlist" in result.stderr
    report = json.loads(result.stdout)
    assert report["failures"] == {serving.FP8: "it ran out of memory."}
    assert report["tokens_a_second"]["nvfp4_tl"]["prefill"] == 100


def test_without_a_gpu_it_says_so(run, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = run("bench")
    assert result.status == 1 and "finds no GPU" in result.stderr


def test_rates_and_means():
    ours, cublas = MEASUREMENTS[0].records()
    assert (ours["teraflops"], cublas["teraflops"]) == (32, 4)
    assert (ours["gigabytes_per_second"], cublas["gigabytes_per_second"]) == (610, 256)
    assert speed_ups(MEASUREMENTS) == {OURS: {16: pytest.approx(4)}}


@pytest.mark.parametrize("wrong", [1.01, torch.nan])
def test_a_wrong_result_is_not_timed(wrong):
    with pytest.raises(NVFP4Error, match="the peer is wrong"):
        check(torch.full((4,), wrong), [torch.ones(4)], "the peer")


def test_the_plot_names_the_gpu_and_the_contenders(work):
    pytest.importorskip("matplotlib")
    plot(MEASUREMENTS, "GPU $x^$", work / "speed.svg")
    drawing = (work / "speed.svg").read_text()
    assert all(text in drawing for text in ("GPU $x^$", OURS, CUBLAS))


@pytest.mark.hopper
def test_a_run_reports_every_cell(run):
    result = run("bench", "--shapes", "1024x2048", "--tokens", "3,100", "--json")
    report = json.loads(result.stdout)
    assert report["machine"]["backend"] == "hopper"
    cells = {(row["tokens"], row["kernel"]) for row in report["results"]}
    assert cells >= {
        (tokens, name) for tokens in (3, 100) for name in (OURS, CUBLAS, OURS_FP8, W8A8)
    }
