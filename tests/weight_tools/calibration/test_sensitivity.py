"""The backward pass that rates layers and channels, and `quantize --keep-sensitive`."""

import json

import pytest
import torch
from safetensors.torch import save_file
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM

from nvfp4_linear.calibration.hooks import on_input
from tests.weight_tools.support import read_settings, read_tensors
from tests.weight_tools.tiny import kl, open_model, write_prose, write_tiny
from weight_tools.calibration.blockwise import Streamer
from weight_tools.calibration.calibrator import Calibrator
from weight_tools.calibration.sensitivity import measure_channels, measure_harm
from weight_tools.calibration.text import text_windows
from weight_tools.rewrite.plan import SENSITIVE, Budget, most_sensitive

TEXT = "--calibration", "text.txt", "--calibration-tokens", 256


@pytest.fixture(autouse=True)
def _text(work):
    write_prose(work / "text.txt", seed=0)


def test_the_layers_harms_add_up_to_about_the_kl(quantize, work, device):
    model = open_model(write_tiny(work / "tiny"), device)
    harm = measure_harm(Streamer(model), text_windows(model, work / "text.txt", 256, 0, ""))
    quantize("tiny")
    assert harm.keys() == model.weights.linears
    assert sum(harm.values()) == pytest.approx(kl("tiny-nvfp4"), rel=0.3)


def test_the_channels_gradients_are_those_of_the_whole_model(work):
    model = open_model(folder := write_tiny(work / "tiny"))
    tokens = text_windows(model, work / "text.txt", 256, 0, "")[:2]
    found = measure_channels(Streamer(model), tokens)
    assert found.keys() == model.weights.linears

    whole, inputs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), {}
    with on_input({name: whole.get_submodule(name) for name in found}, inputs.__setitem__):
        logits = whole(tokens).logits.flatten(0, 1)
    drawn = logits.softmax(dim=1).multinomial(1, generator=torch.Generator().manual_seed(0))
    loss = cross_entropy(logits, drawn.squeeze(1), reduction="sum")
    for layer, gradient in zip(inputs, torch.autograd.grad(loss, [*inputs.values()]), strict=True):
        expected = gradient[:, 1:].square().sum(dim=(0, 1))
        torch.testing.assert_close(found[layer], expected, rtol=1e-3, atol=0)


@pytest.mark.parametrize("method", ["search", "gptq"])
def test_the_worst_layer_is_kept_within_the_budget(quantize, faults, work, method):
    tensors, worst = read_tensors(write_tiny(work / "tiny")), "model.layers.1.mlp.down_proj"
    tensors[f"{worst}.weight"] = tensors[f"{worst}.weight"].clone()
    tensors[f"{worst}.weight"][:, ::16] = 3.0  # outliers in every block, whose inputs are zero
    tensors["model.layers.1.mlp.up_proj.weight"][::16] = 0
    save_file({k: v.clone() for k, v in tensors.items()}, work / "tiny" / "model.safetensors")
    plain = json.loads(quantize("tiny", "--dry-run", "--json"))
    report = json.loads(
        quantize("tiny", "--method", method, *TEXT, "--keep-sensitive", "18kB", "--json")
    )
    assert report["left_alone"][SENSITIVE] == [worst]
    assert 0 < report["bytes_after"] - plain["bytes_after"] <= 18000
    assert worst in read_settings(work / "tiny-nvfp4")["ignore"]
    assert torch.equal(
        read_tensors(work / "tiny-nvfp4")[f"{worst}.weight"], tensors[f"{worst}.weight"]
    )
    assert not faults("tiny-nvfp4")


def test_fused_experts_can_be_kept(quantize, faults, work):
    write_tiny(work / "tiny", "gpt_oss")
    report = json.loads(quantize("tiny", *TEXT, "--keep-sensitive", "1GB", "--json"))
    assert any(name.endswith("experts.gate_up_proj") for name in report["left_alone"][SENSITIVE])
    assert not faults("tiny-nvfp4")
    assert kl("tiny-nvfp4") > 0


@pytest.mark.parametrize(("harmful", "is_warned"), [("experts", False), ("self_attn", True)])
def test_only_experts_that_are_quantized_are_warned_of(run, work, monkeypatch, harmful, is_warned):
    layers = open_model(write_tiny(work / "tiny", "mixtral")).weights.linears
    monkeypatch.setattr(Calibrator, "harm", lambda _: {n: 1.0 for n in layers if harmful in n})
    options = "--keep-sensitive", "1GB", "--format", "compressed-tensors"
    result = run("quantize", "tiny", *TEXT, *options)
    assert result.status == 0
    assert ("wrong output for NVFP4 experts" in result.stderr) == is_warned
    assert ("wrong output for NVFP4 experts" in result.stdout) == is_warned


def test_a_budget_too_small_for_any_layer_is_reported(quantize, work):
    write_tiny(work / "tiny")
    assert "none was kept" in quantize("tiny", *TEXT, "--keep-sensitive", "1%", "--dry-run")


def test_units_are_taken_whole_by_harm_for_each_byte():
    harm = {"0.q_proj": 9, "0.k_proj": 0, "0.v_proj": 0, "0.o_proj": 2, "0.down_proj": 1}
    cost, fused = dict.fromkeys(harm, 10), {"0.q_proj", "0.k_proj", "0.v_proj"}
    assert most_sensitive(harm, cost, 30) == fused
    assert most_sensitive(harm, cost, 29) == {"0.o_proj", "0.down_proj"}
    assert most_sensitive(harm, cost, 1000) == fused | {"0.o_proj"}


@pytest.mark.parametrize(("text", "extra"), [("5%", 50), ("1.5 MB", 1_500_000), ("2KiB", 2048)])
def test_budgets(text, extra):
    assert Budget.parse(text).extra_bytes(1000) == extra


@pytest.mark.parametrize("text", ["5", "-1%", "much", ""])
def test_a_budget_needs_a_number_and_a_unit(refusal, source, text):
    assert "such as 5% or 200MB" in refusal(source, f"--keep-sensitive={text}")
