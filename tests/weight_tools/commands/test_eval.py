"""`weight_tools eval`."""

import json

import pytest
import torch
from safetensors.torch import save_file
from torch.nn.functional import cross_entropy, kl_div
from transformers import AutoModel, AutoModelForCausalLM

from nvfp4_linear import NVFP4Linear
from nvfp4_linear.checkpoint.formats import FORMATS
from tests.nvfp4_linear.checkpoint.samples import OTHER_TOOLS
from tests.weight_tools.support import read_tensors, write_model
from tests.weight_tools.tiny import (
    FAMILIES,
    open_model,
    reference_logits,
    write_prose,
    write_tiny,
)
from weight_tools.calibration.text import text_windows
from weight_tools.model.checkpoint import Checkpoint
from weight_tools.storage.source import Source


@pytest.fixture
def evaluate(run, work):
    def evaluate(*arguments):
        text = write_prose(work / "test.txt", seed=1)
        result = run("eval", *arguments, "--text", text, "--tokens", 160, "--json")
        assert result.status == 0, result.stderr
        return json.loads(result.stdout)

    return evaluate


def test_a_model_without_a_head_needs_a_text_and_is_warned_of(run, quantize, work):
    AutoModel.from_pretrained(write_tiny(work / "tiny", tie_word_embeddings=False)).save_pretrained(
        "tiny"
    )
    text = write_prose(work / "test.txt", seed=1)
    quantize("tiny", "--method", "gptq", "--calibration", text, "--calibration-tokens", 64)
    assert "has no output head" in run("eval", "tiny", "tiny-nvfp4").stderr
    result = run("eval", "tiny", "tiny-nvfp4", "--text", text, "--tokens", 32)
    assert result.status == 0 and "its embeddings stood in" in result.stdout


def test_the_figures_are_those_of_transformers(evaluate, quantize, work):
    original = write_tiny(work / "tiny")
    quantize("tiny")
    report = evaluate("tiny", "tiny-nvfp4")

    checkpoint = Checkpoint.open(Source.find("tiny-nvfp4"))
    rounded = {f"{layer}.weight": checkpoint.dequantize(layer) for layer in checkpoint.layers}
    config = json.loads((original / "config.json").read_text())
    twin = write_model(work / "twin", read_tensors(original) | rounded, config)
    tokens = text_windows(open_model(original), work / "test.txt", 160, 0, "")
    p, q = (
        reference_logits(folder, tokens)[:, :-1].flatten(0, 1).log_softmax(-1)
        for folder in (original, twin)
    )
    perplexities = [float(cross_entropy(x, tokens[:, 1:].flatten()).exp()) for x in (p, q)]
    scores = report["activations"]["a16"]
    kl = float(kl_div(q, p, reduction="batchmean", log_target=True))
    assert scores["kl"] == pytest.approx(kl, rel=1e-3)
    assert scores["top1_agreement"] == pytest.approx(
        torch.eq(p.argmax(1), q.argmax(1)).float().mean()
    )
    assert [report["original_perplexity"], scores["perplexity"]] == pytest.approx(
        perplexities, rel=1e-4
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_fewer_activation_bits_cost_more(evaluate, quantize, work, family):
    write_tiny(work / "tiny", family)
    quantize("tiny")
    kl = {name: each["kl"] for name, each in evaluate("tiny", "tiny-nvfp4")["activations"].items()}
    assert 0 < kl["a16"] != kl["fp8"]
    assert max(kl["a16"], kl["fp8"]) < kl["fp4"] < 0.2


def test_every_format_scores_alike(evaluate, quantize, work):
    write_tiny(work / "tiny")
    reports = []
    for name in FORMATS:
        quantize("tiny", "-o", name, "--format", name)
        reports.append(evaluate("tiny", name, "--activations", "a16"))
    assert [report["format"] for report in reports] == list(FORMATS)
    assert all(list(report["activations"]) == ["a16"] for report in reports)
    first, *rest = (report["activations"]["a16"]["kl"] for report in reports)
    assert rest == pytest.approx([first, first], rel=1e-3)


@pytest.mark.parametrize("name", ["ct_mixed", "modelopt_w4a4_kv"])
def test_other_tools_checkpoints_are_read(evaluate, sample, work, name):
    original = sample("original")
    for path in write_tiny(work / "tiny").glob("tokenizer*"):
        path.rename(original / path.name)
    assert 0 < evaluate(original, OTHER_TOOLS / name)["activations"]["a16"]["kl"] < 0.2


def test_without_text_the_original_writes_some(run, quantize, work):
    write_tiny(work / "tiny")
    quantize("tiny")
    lines = run("eval", "tiny", "tiny-nvfp4", "--tokens", 64).stdout.splitlines()
    assert "2 x 32 tokens of text that the original wrote" in lines[1]
    assert [line.split()[0] for line in lines[3:]] == ["(original)", "a16", "fp8", "fp4"]


def test_mistrals_own_layout_is_refused_with_the_way_round(refusal, quantize, work):
    (folder := work / "mistral").mkdir()
    (folder / "params.json").write_text("{}")
    tensors = {f"{n}.weight": torch.ones(64, 64) for n in ("tok_embeddings", "layers.0.mlp.w2")}
    save_file(tensors, folder / "consolidated.safetensors")
    quantize(folder, "-o", "out")
    for message in refusal(folder, "out", command="eval"), refusal(folder, "--method", "gptq"):
        assert "Mistral's own layout. Give a folder with config.json and model*" in message


def test_the_wrong_models_are_refused(refusal, quantize, work):
    write_tiny(work / "tiny")
    write_tiny(work / "wide", intermediate_size=96)
    write_tiny(work / "deep", num_hidden_layers=3)
    quantize("tiny")
    assert "original model first" in refusal("tiny-nvfp4", "tiny", command="eval")
    assert "is not quantized" in refusal("tiny", "tiny", command="eval")
    assert "is shaped [64, 96] in one" in refusal("wide", "tiny-nvfp4", command="eval")
    assert "3 blocks and the other 2" in refusal("deep", "tiny-nvfp4", command="eval")


@pytest.mark.parametrize("activations", ["fp8", "fp4", "fp4-search"])
def test_a_setting_scores_as_our_layers_do_in_transformers(evaluate, quantize, work, activations):
    original = write_tiny(work / "tiny")
    quantize("tiny")
    if activations == "fp4-search":
        config = json.loads((path := work / "tiny-nvfp4/config.json").read_text())
        config["quantization_config"]["fp4_scales"] = "search"
        path.write_text(json.dumps(config))
    found = evaluate("tiny", "tiny-nvfp4")["activations"][activations[:3]]["kl"]

    checkpoint = Checkpoint.open(Source.find("tiny-nvfp4"))
    model = AutoModelForCausalLM.from_pretrained(original, dtype=torch.float32)
    for name in checkpoint.layers:
        weight, bias = checkpoint.nvfp4(name), model.get_submodule(name).bias
        model.set_submodule(name, NVFP4Linear.from_weight(weight, bias, activations=activations))
    tokens = text_windows(open_model(original), work / "test.txt", 160, 0, "")
    p, q = (
        logits[:, :-1].flatten(0, 1).log_softmax(-1).detach()
        for logits in (reference_logits(original, tokens), model(tokens).logits)
    )
    assert found == pytest.approx(float(kl_div(q, p, reduction="batchmean", log_target=True)), 1e-3)
