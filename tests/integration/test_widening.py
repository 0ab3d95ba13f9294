"""transformers holds as floats the linears that an NVFP4Linear cannot stand in for."""

import pytest
import torch
import transformers
from torch import nn
from transformers.models.qwen3.modeling_qwen3 import Qwen3MLP

import nvfp4_tl.transformers  # noqa: F401
from nvfp4_linear import NVFP4Error, NVFP4Linear, load, quantize_model
from tests.integration.architectures import write_tiny
from tests.integration.checkpoints import (
    PROMPT,
    dequantized_model,
    edited,
    randomize,
    read,
    write_quantized,
)
from weight_tools.model.faults import verify_checkpoint


@pytest.fixture
def check(tmp_path, caplog):
    def check(original, warning, include=(), **inputs):
        folder = write_quantized(original, tmp_path / "nvfp4", include=include)
        reference, inputs = dequantized_model(folder), inputs | {"use_cache": False}
        expected = reference(torch.tensor([PROMPT]), **inputs).logits
        for source in folder, tmp_path / "saved":
            model = type(reference).from_pretrained(source, dtype=torch.float32)
            assert any(isinstance(module, NVFP4Linear) for module in model.modules())
            found = model(torch.tensor([PROMPT]), **inputs).logits
            torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
            if source == folder:
                model.save_pretrained(tmp_path / "saved")
        model = load(type(reference)(reference.config), folder).eval()
        found = model(torch.tensor([PROMPT]), **inputs).logits
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
        assert not verify_checkpoint(str(tmp_path / "saved")).faults
        assert warning in caplog.text

    return check


def test_t5_which_casts_to_a_weights_type(check, tmp_path):
    config = transformers.T5Config(vocab_size=128, d_model=64, d_kv=16, d_ff=96, num_layers=1)
    randomize(transformers.T5ForConditionalGeneration(config)).save_pretrained(tmp_path / "t5")
    warning = "DenseReluDense.wo' as floats: the model computes in the weight's type"
    check(tmp_path / "t5", warning, decoder_input_ids=torch.tensor([PROMPT]))


def test_a_subclass_with_its_own_forward(check, original, monkeypatch):
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    def init(self, config, usual=Qwen3MLP.__init__):
        usual(self, config)
        self.up_proj = Doubling(config.hidden_size, config.intermediate_size, bias=False)

    folder = original("qwen3")
    monkeypatch.setattr(Qwen3MLP, "__init__", init)
    check(folder, "up_proj' as floats: Doubling has a forward of its own")


@pytest.mark.parametrize(
    ("architecture", "warning"),
    [
        ("MiniMaxM3SparseForConditionalGeneration", "up_proj' as floats: transformers merges"),
        ("HrmTextForCausalLM", "gate_up_proj' as floats: transformers merges or splits"),
    ],
)
def test_linears_that_are_merged_or_split(check, tmp_path, architecture, warning):
    check(write_tiny(tmp_path / "original", architecture), warning)


@pytest.mark.parametrize(
    "architecture",
    [
        "Ernie4_5_VLMoeForConditionalGeneration",  # dealt out to two modules
        "MuseSparkForConditionalGeneration",  # with a norm
        "DiffusionGemmaForBlockDiffusion",  # tied
    ],
)
def test_unusual_experts_are_not_widened(tmp_path, architecture):
    folder = write_quantized(write_tiny(tmp_path / "original", architecture), tmp_path / "nvfp4")
    reference, tokens = dequantized_model(folder), torch.tensor([PROMPT])
    inputs = {"input_ids": tokens, "decoder_input_ids": tokens}
    if architecture.startswith("Ernie"):  # half go to the experts for images
        inputs["moe_mm_token_type_ids"] = tokens % 2
    for source in folder, tmp_path / "saved":
        model, notes = type(reference).from_pretrained(
            source, dtype=torch.float32, output_loading_info=True
        )
        assert not any(notes.values())
        model.tie_weights()
        assert not [name for name, _ in model.named_parameters() if name.endswith("down_proj")]
        torch.testing.assert_close(
            model(**inputs).logits, reference(**inputs).logits, atol=1e-4, rtol=0
        )
        if source == folder:
            model.save_pretrained(tmp_path / "saved")
    before, after = (read(each)[0] for each in (folder, tmp_path / "saved"))
    for name in filter(lambda name: ".experts." in name, {*before, *after}):
        assert torch.equal(before[name].float(), after[name].float()), name


@pytest.mark.parametrize("architecture", ["HYV4ForCausalLM", "Step3p7ForConditionalGeneration"])
def test_experts_are_saved_under_the_names_that_they_came_with(tmp_path, architecture):
    original = write_tiny(tmp_path / "original", architecture)
    kind = getattr(transformers, architecture)
    folder = write_quantized(original, tmp_path / "nvfp4")
    model, before = kind.from_pretrained(folder), read(folder)[0]
    for each in model, load(kind(model.config), folder):
        each.save_pretrained(tmp_path / "saved")
        after = read(tmp_path / "saved")[0]
        torch.testing.assert_close(after, before, atol=0, rtol=0, check_dtype=False)  # HY-V4's head
    quantize_model(kind.from_pretrained(original)).save_pretrained(tmp_path / "saved")
    stored = {name for name in read(tmp_path / "saved")[0] if ".experts." in name}
    assert stored == {name for name in before if ".experts." in name}


def test_experts_that_a_rule_for_other_layers_would_reshape_are_saved(tmp_path):
    original = write_tiny(tmp_path / "original", "InklingForConditionalGeneration")
    kind = transformers.InklingForConditionalGeneration
    model = kind.from_pretrained(write_quantized(original, tmp_path / "nvfp4"))
    model.save_pretrained(tmp_path / "saved")
    again = kind.from_pretrained(tmp_path / "saved")
    torch.testing.assert_close(again.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_experts_that_are_saved_with_anothers_stay_in_floats(tmp_path):
    original = write_tiny(tmp_path / "original", "Ernie4_5_VLMoeForConditionalGeneration")
    model = quantize_model(transformers.AutoModelForImageTextToText.from_pretrained(original))
    model.save_pretrained(tmp_path / "saved")
    before, after = (read(each)[0] for each in (original, tmp_path / "saved"))
    for name in filter(lambda name: ".experts." in name, {*before, *after}):
        assert torch.equal(before[name], after[name]), name


def test_load_leaves_no_tied_experts_unread(tmp_path):
    original = write_tiny(tmp_path / "original", "DiffusionGemmaForBlockDiffusion")
    model = transformers.DiffusionGemmaForBlockDiffusion.from_pretrained(original)
    with pytest.raises(NVFP4Error, match=r"lacks 'model\.encoder.*experts.*use from_pretrained"):
        load(model, write_quantized(original, tmp_path / "nvfp4"))


def test_experts_whose_norm_is_missing_are_refused(tmp_path):
    original = write_tiny(tmp_path / "original", "MuseSparkForConditionalGeneration")
    folder = write_quantized(original, tmp_path / "nvfp4")
    with edited(folder, folder) as (tensors, _):
        del tensors[name := "model.language_model.layers.1.mlp.experts.post_expert_norm.weight"]
    with pytest.raises(NVFP4Error, match=f"lacks {name}"):
        transformers.MuseSparkForConditionalGeneration.from_pretrained(folder)


def test_linears_that_are_tied(check, tmp_path):
    original = write_tiny(tmp_path / "original", "Zamba2ForCausalLM")
    check(original, "as floats: the weight is tied", include=["shared_transformer.self_attn"])
