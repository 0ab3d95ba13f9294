import json

import pytest
import torch

from tests.nvfp4_linear.checkpoint.samples import OTHER_TOOLS, SAMPLES
from tests.weight_tools.support import llama_tensors, read_tensors, write_model

ORIGINAL = OTHER_TOOLS / "original"


@pytest.mark.parametrize("name", SAMPLES)
def test_the_report_tells_the_truth(run, convert, name):
    folder = OTHER_TOOLS / name
    summary = json.loads(run("inspect", folder, "--original", ORIGINAL, "--json").stdout)
    original, rounded = read_tensors(ORIGINAL), read_tensors(convert(folder, "bf16"))
    changed = {k.removesuffix(".weight") for k in original if not original[k].equal(rounded[k])}
    assert summary["format"] == ("modelopt" if name.startswith("m") else "compressed-tensors")
    assert summary["bytes"] == (folder / "model.safetensors").stat().st_size
    assert summary["weights"] == sum(tensor.numel() for tensor in original.values())
    assert {layer["name"] for layer in summary["layers"]} == changed
    matrices = {key.removesuffix(".weight") for key, tensor in original.items() if tensor.ndim == 2}
    assert {n for names in summary["left_alone"].values() for n in names} == matrices - changed
    for layer in summary["layers"]:
        before, after = (
            tensors[f"{layer['name']}.weight"].float() for tensors in (original, rounded)
        )
        error = (after - before).norm() / before.norm()
        assert layer["error"] == pytest.approx(error, abs=2**-9)  # `after` was rounded to bfloat16


def test_the_summary_counts_scales_and_padding(run, quantize, source):
    quantize(source)
    bits = 4.5 * (22528 + 64 * 128) / (22528 + 64 * 80) + 7 * 32 / 27648
    lines = [" ".join(line.split()) for line in run("inspect", "tiny-nvfp4").stdout.splitlines()]
    assert "Format nvfp4_tl" in lines
    assert f"Quantized 55,296 weights, {bits:.2f} bits each" in lines
    assert "Layers 14 in NVFP4 W4A16" in lines
    assert "Left alone output heads and routers: lm_head" in lines


def test_errors_are_drawn_as_bars(run):
    lines = run("inspect", OTHER_TOOLS / "ct_mixed", "--original", ORIGINAL).stdout.splitlines()
    bars = {line.split()[0]: line.count("#") for line in lines if "#" in line}
    assert len(bars) == 11
    assert bars["model.layers.0.mlp.up_proj"] > 2 * bars["model.layers.0.self_attn.q_proj"]


def test_a_picture_keeps_names_as_plain_text(run, quantize, work):
    pytest.importorskip("matplotlib")
    tensors = llama_tensors() | {"_$\\oops$\x1b.0.fc1.weight": torch.randn(4, 16)}
    quantize(write_model(work / "tiny", tensors))
    assert run("inspect", "tiny-nvfp4", "--original", "tiny", "--plot", "errors.svg").status == 0
    assert r"_$\oops$\x1b.*.fc1" in (work / "errors.svg").read_text()


def test_bad_options_are_refused(run, refusal, source):
    folder = OTHER_TOOLS / "ct_w4a16"
    assert "needs --original" in run("inspect", folder, "--plot", "a.png").stderr
    assert "was made from" in refusal(folder, "--original", source, command="inspect")
    message = refusal(folder, "--original", ORIGINAL, "--plot", "a.txt", command="inspect")
    assert "--plot is a.txt; expected a .png" in message
