"""Absurd input is refused in one line, and large tensors are handled in slices."""

import json
from types import SimpleNamespace

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode

from nvfp4_linear import NVFP4Error
from nvfp4_linear.checkpoint import expressions, layer
from nvfp4_linear.checkpoint.headers import DTYPES, Spec
from tests.nvfp4_linear.checkpoint.samples import JSON, OTHER_TOOLS, damaged
from tests.weight_tools.support import CONFIG, contents, edit, llama_tensors, write_model
from tests.weight_tools.tiny import write_prose, write_tiny
from weight_tools.calibration import tokenizer
from weight_tools.model import architecture

GPTQ = "--method", "gptq", "--calibration-tokens", 16
ENDLESS = r"re:(.|.)*[XY]\d"


def configure(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


@pytest.mark.parametrize(
    "changes",
    [
        {"num_hidden_layers": 10_001},
        {"n_layer": 1e300},
        {"text_config": {"num_local_experts": 10**9}},
        {"vision_config": {"depths": [2, 10**30]}},
        {"num_labels": 10**6},
    ],
)
def test_a_count_in_a_config(refusal, faults, source, sample, changes):
    assert "above the limit of 1" in refusal(configure(source, **changes))
    quantized = configure(sample("ct_w4a16"), **changes)
    assert "above the limit of 1" in refusal(quantized, command="inspect")
    assert "above the limit of 1" in faults(quantized)[str(quantized)]


def test_large_numbers_that_count_no_modules_are_fine(quantize, source):
    large = {"max_position_embeddings": 10**7, "model_max_length": 10**30, "rope_theta": 10**9}
    quantize(configure(source, **large, label2id={"num_layers": 20_000}))


@pytest.mark.parametrize(
    ("family", "changes", "expected"),
    [
        ("llama", {"num_hidden_layers": 10_000}, "modules, the limit for 20 tensors"),
        ("llama", {"head_dim": 10**9}, "is shaped [64, 64], where"),
        ("llama", {"max_position_embeddings": -1}, "a context of -1 tokens"),
        ("mixtral", {"num_local_experts": 100_000}, "is shaped [4, 64], where"),
        ("mixtral", {"num_experts_per_tok": 10**9}, "with its config.json, transformers fails"),
        ("gptj", {"n_positions": 10**9}, "of buffers, above the limit of 1.0 GB"),
    ],
)
def test_a_model_that_cannot_be_run(refusal, work, monkeypatch, family, changes, expected):
    monkeypatch.setattr(architecture, "SPARE_MODULES", 100)
    folder = write_tiny(work / "tiny", family, **{"rotary_dim": 8} if family == "gptj" else {})
    assert expected in refusal(configure(folder, **changes), *GPTQ)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [({"num_local_experts": 100_000}, "experts' matrices"), ({"num_hidden_layers": 50}, "modules")],
)
def test_verify_builds_no_such_model(quantize, faults, work, monkeypatch, changes, expected):
    monkeypatch.setattr(architecture, "SPARE_MODULES", 100)
    monkeypatch.setattr(architecture, "MODULES_PER_TENSOR", 1)
    quantize(write_tiny(work / "tiny", "gpt_oss"))
    folder = configure(work / "tiny-nvfp4", layer_types=None, **changes)
    assert expected in faults(folder)["config.json"]


def test_any_config_runs_or_is_refused(run, work):
    folder, text = write_tiny(work / "tiny", "mixtral"), write_prose(work / "text.txt", seed=0)
    config = json.loads((folder / "config.json").read_text())
    sizes = st.sampled_from([-1, 0, 1, 3, 999, 10**9, 10**30, 1.5, "\x1b[2J"])
    resized = st.dictionaries(st.sampled_from(sorted(config)), sizes, min_size=1, max_size=1)

    @given(resized.map(lambda changes: config | changes) | damaged([config]))
    def check(content):
        (folder / "config.json").write_text(json.dumps(content))
        result = run("quantize", folder, "--dry-run", "--keep-sensitive", "1%", *options)
        assert result.status == result.stderr.count("error: ")
        assert "\x1b" not in result.stderr

    options = "--calibration", text, "--calibration-tokens", 16
    check()


def test_too_many_tokens(refusal, work, monkeypatch):
    folder = write_tiny(work / "tiny")
    assert "above the limit of 4,194,304" in refusal(folder, *GPTQ[:3], 2**22 + 1)
    assert "above the limit" in refusal(folder, folder, "--tokens", 10**30, command="eval")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=10**9))
    assert "need 2.1 GB of RAM, and 1.0 GB is free" in refusal(folder, *GPTQ[:3], 2**22)


@pytest.mark.parametrize(
    "template", ["{% for _ in range(99999) %}" * 3 + "{% endfor %}" * 3, "{{ 'a' * 1100000 }}"]
)
def test_a_chat_template_that_goes_on_and_on(refusal, work, monkeypatch, template):
    monkeypatch.setattr(tokenizer, "TEMPLATE_SECONDS", 0.1)
    (write_tiny(work / "tiny") / "chat_template.jinja").write_text(template)
    assert "chat template in tiny passed the limit" in refusal("tiny", *GPTQ)


def test_a_pattern_that_backtracks(refusal, sample, source, monkeypatch):
    monkeypatch.setattr(expressions, "MOST_SECONDS", 0.05)
    assert "passed the limit of 0.05 s" in refusal(source, "--ignore", ENDLESS)
    message = refusal(edit(sample("ct_mixed"), ignore=[ENDLESS]), command="inspect")
    assert f"quantization_config.ignore: The pattern {ENDLESS!r} passed the limit" in message


@pytest.mark.parametrize(
    ("name", "ignore", "expected"),
    [
        ("ct_w4a16", ["re:" + "a" * 500 + str(n) for n in range(500)], "250,000 characters"),
        ("modelopt_w4a4_kv", ["*" * 500 + str(n) for n in range(500)], "250,000 characters"),
        ("modelopt_w4a4_kv", ["[" * 100_000], "at most 512 characters"),
    ],
)
def test_patterns_that_are_too_long(refusal, sample, name, ignore, expected):
    assert expected in refusal(edit(sample(name), ignore=ignore), command="inspect")


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ({"a." * 300: (1,)}, "600 characters, above the limit of 512"),
        ({"a": (1,) * 33}, "up to 32 sizes"),
        (
            {f"0.experts.{stack}_proj": (2**23, 0, 0) for stack in ("gate_up", "down")},
            "tensors, above the limit of 2,000,000",
        ),
    ],
)
def test_a_header(refusal, work, shapes, expected):
    tensors = llama_tensors() | {name: torch.zeros(shape) for name, shape in shapes.items()}
    assert expected in refusal(write_model(work / "tiny", tensors, CONFIG))


@given(st.sampled_from([*DTYPES, "F4"]), st.lists(st.integers(-1, 2**64) | JSON, max_size=3))
def test_any_entry_of_a_remote_header_is_read_or_refused(dtype, shape):
    try:
        spec = Spec.parse("name", dtype, shape)
    except NVFP4Error as error:
        assert str(error).startswith("name ")
    else:
        assert type(spec.nbytes) is int and spec.nbytes >= 0


class WidestFloats(TorchFunctionMode):
    """The most elements in any tensor that is wider than 16 bits, and takes memory."""

    elements = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.itemsize > 2 and result.is_floating_point():
            self.elements = max(self.elements, 0 if result.is_meta else result.numel())
        return result


@pytest.mark.parametrize("name", ["ct_mixed", "modelopt_mixed"])
def test_no_whole_matrix_is_held_in_float32(run, work, monkeypatch, name):
    def outputs(output):
        run("convert", OTHER_TOOLS / name, "-o", output, "--format", "bf16")
        said = run("inspect", OTHER_TOOLS / name, "--original", OTHER_TOOLS / "original")
        return contents(work / output), said.stdout

    whole = outputs("whole")
    monkeypatch.setattr(layer, "SLICE_ELEMENTS", 256)
    with WidestFloats() as widest:
        assert outputs("sliced") == whole
    assert "Weight error" in whole[1]
    assert 0 < widest.elements <= 512  # a row is padded to 64 columns
