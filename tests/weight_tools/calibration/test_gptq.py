"""`weight_tools quantize --method gptq`."""

import json
import re
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import save_file

from nvfp4_linear.calibration import block
from nvfp4_linear.calibration.block import BlockQuantizer
from nvfp4_linear.errors import NVFP4Error
from tests.weight_tools.support import contents, read_tensors
from tests.weight_tools.tiny import FAMILIES, kl, write_prose, write_tiny

GPTQ = "--method", "gptq", "--calibration", "text.txt", "--calibration-tokens", 512


@pytest.fixture(autouse=True)
def _text(work):
    write_prose(work / "text.txt", seed=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_it_beats_search_on_other_text(quantize, faults, work, family):
    write_tiny(work / "tiny", family)
    quantize("tiny", "-o", "search")
    report = json.loads(quantize("tiny", "-o", "gptq", *GPTQ, "--json"))
    assert (report["calibration"], report["calibration_tokens"]) == ("text.txt", 512)
    assert not faults("gptq")
    assert kl("gptq") < 0.8 * kl("search")


def test_fused_layers_share_a_global_scale_and_ignored_ones_are_copied(quantize, work):
    original = read_tensors(write_tiny(work / "tiny"))
    quantize("tiny", *GPTQ, "--ignore", "layers.0", "--ignore", "o_proj")
    written = read_tensors(work / "tiny-nvfp4")
    scales = {float(written[f"model.layers.1.self_attn.{n}_proj.weight_scale_2"]) for n in "qkv"}
    assert len(scales) == 1
    assert all(written[n].equal(original[n]) for n in original if "layers.0" in n or "o_proj" in n)


def test_without_text_the_seed_decides_the_result(quantize, work):
    write_tiny(work / "tiny")
    for name, seed in ("first", 1), ("again", 1), ("other", 2):
        said = quantize("tiny", "-o", name, *GPTQ[:2], "--calibration-tokens", 128, "--seed", seed)
        assert "128 tokens of text that the model wrote" in said
    assert contents(work / "first") == contents(work / "again") != contents(work / "other")


@pytest.mark.parametrize("form", ["nvfp4_tl", "compressed-tensors"])
def test_a_resumed_run_writes_the_same_bytes(quantize, run, work, monkeypatch, form):
    monkeypatch.setattr("weight_tools.storage.writer.SHARD_BYTES", 30_000)
    write_tiny(work / "tiny", num_hidden_layers=3)
    arguments = "tiny", *GPTQ, "--format", form
    quantize(*arguments, "-o", "whole")
    blocks, real = [], BlockQuantizer.run

    def interrupted_once(self, *text):
        blocks.append(self.layers[0].split(".")[2])
        if len(blocks) == 3:
            raise KeyboardInterrupt
        return real(self, *text)

    monkeypatch.setattr(BlockQuantizer, "run", interrupted_once)
    assert run("quantize", *arguments, "-o", "resumed").status != 0
    assert "Resumed" in quantize(*arguments, "-o", "resumed")
    assert blocks == ["0", "1", "2", "2"]
    assert contents(work / "resumed") == contents(work / "whole")


def test_a_failure_in_a_late_block_keeps_the_earlier_ones(quantize, run, work, monkeypatch):
    write_tiny(work / "tiny")
    real = BlockQuantizer.run

    def failing(self, *text):
        if ".1." in self.layers[0]:
            raise NVFP4Error("The Hessian is not finite.")
        return real(self, *text)

    with monkeypatch.context() as patch:
        patch.setattr(BlockQuantizer, "run", failing)
        log = run("quantize", "tiny", *GPTQ).stderr
    assert re.search(r"Quantizing by gptq on \w+: 50%, model.layers.0, [\d.]+ \S+, \S+ left", log)
    assert "Resumed" in quantize("tiny", *GPTQ)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them_give_the_same_output(quantize, work, encoding):
    write_tiny(work / "tiny")
    quantize("tiny", *GPTQ[:4], "--calibration-tokens", 32, "-o", "clean")
    for path in [*work.glob("tiny/*.json"), work / "tiny/chat_template.jinja"]:
        path.write_text(path.read_text(), encoding, newline="\r\n")
    quantize("tiny", *GPTQ[:4], "--calibration-tokens", 32)
    assert contents(work / "tiny-nvfp4") == contents(work / "clean")


def test_experts_without_tokens_and_in_several_passes(quantize, work, monkeypatch):
    write_tiny(work / "tiny", "mixtral", num_local_experts=20, num_experts_per_tok=1)
    monkeypatch.setattr(block, "HESSIAN_BYTES", 10**5)
    report = json.loads(quantize("tiny", *GPTQ[:4], "--calibration-tokens", 16, "--json"))
    assert report["quantized_layers"] == 2 * (4 + 3 * 20)
    assert report["weight_error"] < 0.1


def test_a_multimodal_model_is_calibrated_on_its_text_alone(quantize, faults, work):
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=FAMILIES["gemma3_text"],
        vision_config=tower | {"num_hidden_layers": 1, "image_size": 16, "patch_size": 4},
        mm_tokens_per_image=4,
    )
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(write_tiny(work / "tiny"))
    report = json.loads(quantize("tiny", *GPTQ[:2], "--calibration-tokens", 64, "--json"))
    assert (report["quantized_layers"], report["warnings"]) == (14, [])
    assert not faults("tiny-nvfp4")


def test_short_text_and_layers_that_never_run_are_reported(quantize, work):
    tensors = read_tensors(write_tiny(work / "tiny"))
    tensors["model.layers.2.mlp.down_proj.weight"] = torch.randn(64, 80)
    save_file({k: v.clone() for k, v in tensors.items()}, work / "tiny" / "model.safetensors")
    write_prose(work / "text.txt", seed=0, characters=70)
    said = quantize("tiny", *GPTQ)
    assert "gave only 64 of the 512 tokens" in said
    assert "No text passes through model.layers.2.mlp.down_proj" in said


def test_a_dry_run_does_not_run_the_model(quantize, source):
    assert "Would quantize 14 linear layers" in quantize(source, *GPTQ, "--dry-run")


def test_text_without_gptq_is_refused(refusal, source):
    assert "Add --method gptq" in refusal(source, "--calibration", "text.txt")


def test_only_running_the_model_needs_transformers(source):
    script = (
        "import sys; sys.modules['transformers'] = None; import weight_tools.cli as c; c.main()"
    )
    command = [sys.executable, "-c", script, "quantize", source, *GPTQ[:2]]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.stderr.startswith("error: This command runs the model, which needs transformers")


def test_a_named_column_calibrates_as_its_text_does(quantize, refusal, run, work):
    write_tiny(work / "tiny", num_hidden_layers=1)
    (work / "a.csv").write_text(f"id,review\n1,{(work / 'text.txt').read_text()}\n")
    quantize("tiny", "-o", "text", *GPTQ)
    quantize("tiny", "-o", "table", *GPTQ, "--calibration", "a.csv", "--column", "review")
    assert contents(work / "text") == contents(work / "table")
    table = "--text", "a.csv", "--column", "review", "--tokens", 64
    assert run("eval", "tiny", "table", *table).status == 0
    assert "--column needs a data set" in refusal("tiny", *GPTQ[:2], "--column", "review")
    assert "['id', 'review']" in refusal("absent", *GPTQ, "--calibration", "a.csv", "--dry-run")
