"""Running block by block gives what transformers gives."""

import json
from importlib.util import find_spec

import pytest
import torch
import transformers
from safetensors.torch import save_file
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from nvfp4_linear.errors import NVFP4Error
from tests.integration import architectures
from tests.weight_tools.support import read_tensors
from tests.weight_tools.tiny import CONTEXT, FAMILIES, open_model, reference_logits, write_tiny
from weight_tools.calibration import blockwise
from weight_tools.calibration.blockwise import Streamer
from weight_tools.model.architecture import empty_model


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def held_blocks(model):
    """Those with any parameter in memory. A decoder that runs whole keeps its embeddings."""
    table = model.language_model.get_input_embeddings().weight
    return [
        block
        for block in model.blocks
        if any(p.numel() and not p.is_meta and p is not table for p in block.parameters())
    ]


def streamed_logits(folder, tokens, device="cpu"):
    """Also checks that no more than one block is held."""
    streamer = Streamer(model := open_model(folder, device))
    batches = streamer.start(tokens)
    for number, block in enumerate(model.blocks):
        with model.loaded(number):
            assert held_blocks(model) == [block]
            streamer.advance(number, batches)
    assert not held_blocks(model)
    return torch.cat([streamer.logits(batch) for batch in batches]).cpu()


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_equal_those_of_transformers(tmp_path, family, device):
    folder, tokens = write_tiny(tmp_path, family), torch.randint(64, (3, CONTEXT))
    logits = streamed_logits(folder, tokens, device)
    torch.testing.assert_close(logits, reference_logits(folder, tokens), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "architecture",
    [
        "Llama4ForCausalLM",  # experts that are given no routing
        "MuseSparkForConditionalGeneration",  # experts with a norm
        "Step3p7ForConditionalGeneration",  # experts that the model knows only as stacks
        "OlmoHybridForCausalLM",  # convolutions that are merged as they load
        "MiniMaxM3SparseForConditionalGeneration",  # linears, likewise
        "ZayaForCausalLM",  # blocks that pass on a second tensor, by its place
        "HYV4ForCausalLM",  # and by name
        "Idefics3ForConditionalGeneration",  # takes its tower's device for its own
        "GraniteSpeechForConditionalGeneration",  # a tower with more weights than the decoder
        "Ernie4_5_VLMoeForConditionalGeneration",  # experts that are dealt out to two modules
        "MllamaForConditionalGeneration",  # blocks that a text skips
        "DoryForCausalLM",  # blocks that run again
        "HrmTextForCausalLM",  # in two stacks, with linears that are split as they load
        pytest.param(  # runs a part of its towers on text
            "Gemma3nForConditionalGeneration",
            marks=pytest.mark.skipif(not find_spec("timm"), reason="needs timm"),
        ),
    ],
)
def test_an_unusual_model_gives_the_logits_of_transformers(tmp_path, architecture):
    folder, tokens = architectures.write_tiny(tmp_path, architecture), torch.randint(64, (2, 16))
    whole = getattr(transformers, architecture).from_pretrained(folder, dtype=torch.float32)
    expected = whole(input_ids=tokens, use_cache=False).logits
    torch.testing.assert_close(streamed_logits(folder, tokens), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize("saved_as", ["LlamaModel", "LlamaForCausalLM"])
def test_the_embeddings_are_the_head_of_a_model_that_was_saved_without_one(
    tmp_path, saved_as, is_tied
):
    base = transformers.AutoModel.from_pretrained(write_tiny(tmp_path, tie_word_embeddings=is_tied))
    base.save_pretrained(folder := tmp_path / "base")
    change_config(folder, architectures=[saved_as])
    tokens = torch.randint(64, (2, 16))
    expected = base(tokens).last_hidden_state @ base.embed_tokens.weight.T
    torch.testing.assert_close(streamed_logits(folder, tokens), expected, atol=1e-4, rtol=1e-4)
    assert open_model(folder).has_head == is_tied


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_the_whole_model_runs_in_bfloat16_and_is_then_released(tmp_path, family):
    model = open_model(write_tiny(tmp_path, family))
    with model.whole(torch.bfloat16):
        assert model.module(torch.randint(64, (1, 4))).logits.dtype == torch.bfloat16
    assert all(p.is_meta for p in model.blocks.parameters())
    assert model.module.lm_head.weight.dtype == torch.float32


def test_a_models_own_code_is_never_run(tmp_path):
    folder = write_tiny(tmp_path)
    (folder / "own.py").write_text("raise SystemExit('it ran')")
    auto_map = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    change_config(folder, auto_map=auto_map, attn_implementation="flash_attention_2")
    assert open_model(folder).module.config._attn_implementation == "sdpa"
    change_config(folder, architectures=["OwnForCausalLM"])
    with pytest.raises(NVFP4Error, match=r"no architecture OwnForCausalLM.*own code is never"):
        open_model(folder)


@pytest.mark.parametrize(
    ("family", "name", "message"),
    [
        ("llama", "model.norm.weight", "model.norm.weight is missing"),
        ("mixtral", "lm_head.weight", "lm_head.weight is missing"),
        ("mixtral", "model.layers.1.block_sparse_moe.experts.3.w3.weight", "experts are missing"),
    ],
)
def test_a_missing_tensor_is_refused(tmp_path, family, name, message):
    tensors = read_tensors(write_tiny(tmp_path, family))
    save_file(
        {k: v.clone() for k, v in tensors.items() if k != name}, tmp_path / "model.safetensors"
    )
    with pytest.raises(NVFP4Error, match=message):
        open_model(tmp_path)


def test_a_decoder_that_works_between_its_blocks_runs_whole(tmp_path, monkeypatch):
    folder, tokens = write_tiny(tmp_path), torch.randint(64, (2, 16))
    plain, call = reference_logits(folder, tokens), LlamaDecoderLayer.__call__
    monkeypatch.setattr(LlamaDecoderLayer, "__call__", lambda b, x, **k: call(b, 2 * x, **k))
    expected = reference_logits(folder, tokens)
    assert not torch.allclose(expected, plain, atol=0.01)
    torch.testing.assert_close(streamed_logits(folder, tokens), expected, atol=1e-4, rtol=1e-4)

    monkeypatch.setattr(blockwise, "free_bytes", lambda _: 1000)
    with pytest.raises(NVFP4Error, match=r"cannot run one by one.* 1\.0 kB is free"):
        Streamer(open_model(folder))


def test_a_diffusion_model_is_refused(tmp_path):
    with pytest.raises(NVFP4Error, match="denoises a canvas"):
        open_model(architectures.write_tiny(tmp_path, "DiffusionGemmaForBlockDiffusion"))


def test_a_config_with_an_infinity_in_it_opens(tmp_path):
    folder = write_tiny(tmp_path, upper_limit=float("inf"))  # as in Mamba 2's time_step_limit
    assert open_model(folder).module.config.upper_limit == float("inf")


def test_a_tower_without_sdpa_leaves_it_to_the_language_model():
    from transformers import Gemma4Config

    text = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    config = Gemma4Config(text_config=text, audio_config={"num_hidden_layers": 1}).to_dict()
    config["architectures"] = ["Gemma4ForConditionalGeneration"]
    built = empty_model(config, tensors=1000, sdpa=True).config
    assert built.text_config._attn_implementation == "sdpa"
    assert built.audio_config._attn_implementation == "eager"
