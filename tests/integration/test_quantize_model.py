"""quantize_model, save and load on the models of transformers and diffusers."""

import copy

import pytest
import torch
import transformers
from torch import nn
from transformers import AutoModelForCausalLM

import nvfp4_tl.transformers  # noqa: F401
from nvfp4_linear import NVFP4Experts, NVFP4Linear, load, quantize_model, save, skipped_layers
from nvfp4_linear.checkpoint.policy import Role
from tests.integration import architectures, engine
from tests.integration.checkpoints import (
    MIXTURES,
    PROMPT,
    TOLERANCE,
    assert_matches_model,
    dequantized_model,
    read,
    write_with_tower,
)
from tests.nvfp4_linear.support import same_state
from tests.weight_tools.tiny import open_model, write_prose, write_tiny
from weight_tools.calibration.text import text_windows
from weight_tools.cli import main

TOKENS = torch.tensor([PROMPT])


@torch.no_grad()
def logits(model):
    return model.eval()(TOKENS, use_cache=False).logits


def opened(folder, auto=AutoModelForCausalLM):
    """Not mapped from the file: some CPUs' sums depend on how a matrix is aligned."""
    model = auto.from_pretrained(folder, dtype=torch.float32)
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    return model


def skeleton(folder, auto=AutoModelForCausalLM):
    with torch.device("meta"):
        return auto.from_config(transformers.AutoConfig.from_pretrained(folder))


def tool(*arguments):
    with pytest.raises(SystemExit, match=r"^0$"):
        main([*map(str, arguments)])


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neox", "gemma3_text", *MIXTURES])
def test_a_model_becomes_what_the_tool_makes_and_every_loader_opens_it(
    original, quantized, family, tmp_path
):
    model = quantize_model(opened(original(family)))
    assert set(skipped_layers(model).values()) <= {Role.EMBEDDING, Role.HEAD_OR_ROUTER}
    assert any(isinstance(m, NVFP4Experts) for m in model.modules()) == (family in MIXTURES)
    expected = logits(model)
    torch.testing.assert_close(
        expected, logits(dequantized_model(quantized(family))), atol=TOLERANCE, rtol=0
    )

    model.save_pretrained(tmp_path / "theirs")
    save(model, tmp_path / "ours")
    for folder in tmp_path / "theirs", tmp_path / "ours":
        assert torch.equal(logits(opened(folder)), expected)
        assert torch.equal(logits(load(skeleton(folder), folder)), expected)
    tool("verify", tmp_path / "theirs")
    assert same_state(load(skeleton(original(family)), quantized(family)).float(), model)


def test_a_model_whose_files_have_other_names(tmp_path):
    auto = transformers.AutoModelForImageTextToText
    model = quantize_model(opened(write_with_tower(tmp_path / "original"), auto))
    model.save_pretrained(folder := tmp_path / "saved")
    tensors, config = read(folder)
    for key in "ignore", "in_features":
        assert {f"{layer}.weight" for layer in config["quantization_config"][key]} <= tensors.keys()
    assert torch.equal(logits(opened(folder, auto)), logits(model))
    assert torch.equal(logits(load(skeleton(folder, auto), folder)), logits(model))


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_vllm_serves_what_save_pretrained_wrote(run, original, family, tmp_path):
    model = quantize_model(opened(original(family)))
    model.save_pretrained(tmp_path)
    assert_matches_model(run(engine.ask, tmp_path).value, model)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_oss"])
def test_gptq_is_as_accurate_as_the_tools(family, tmp_path):
    folder, text = write_tiny(tmp_path / "tiny", family), write_prose(tmp_path / "text", seed=0)
    options = "--method", "gptq", "--calibration", text, "--calibration-tokens", 512
    tool("quantize", folder, "-o", tmp_path / "tool", *options)
    windows = text_windows(open_model(folder), text, 512, 0, "")
    ours = quantize_model(opened(folder), method="gptq", calibration=windows.split(2))
    tools = opened(tmp_path / "tool")
    if family == "llama":  # the tool computes the others in a slightly different order
        assert same_state(ours, tools)
    with torch.no_grad():
        true = opened(folder)(windows).logits
        assert ours(windows).logits.dist(true) < 1.1 * tools(windows).logits.dist(true)


def flux():
    return pytest.importorskip("diffusers").FluxTransformer2DModel(
        in_channels=16,
        num_layers=2,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=4,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(4, 6, 6),
    )


def flux_batch():
    return {
        "hidden_states": torch.randn(4, 16, 16),
        "encoder_hidden_states": torch.randn(4, 8, 32),
        "pooled_projections": torch.randn(4, 32),
        "timestep": torch.rand(4),
        "img_ids": torch.rand(16, 3),
        "txt_ids": torch.zeros(8, 3),
    }


def wan():
    sizes = {"in_channels": 4, "out_channels": 4, "text_dim": 32, "freq_dim": 32, "ffn_dim": 96}
    return pytest.importorskip("diffusers").WanTransformer3DModel(
        num_attention_heads=4, attention_head_dim=16, num_layers=2, rope_max_seq_len=8, **sizes
    )


def wan_batch():
    return {
        "hidden_states": torch.randn(4, 4, 2, 8, 8),
        "timestep": torch.randint(1000, (4,)),
        "encoder_hidden_states": torch.randn(4, 8, 32),
    }


def with_dequantized_weights(dense, model):
    for name, layer in model.named_modules():
        if isinstance(layer, NVFP4Linear):
            dense.get_submodule(name).weight.data = layer.dequantize()
    return dense


@pytest.mark.parametrize(("make", "batch"), [(flux, flux_batch), (wan, wan_batch)])
@torch.no_grad()
def test_a_diffusion_model_is_quantized_whole_calibrated_and_saved(make, batch, tmp_path):
    dense, inputs = make(), batch()
    searched, model = quantize_model(copy.deepcopy(dense)), copy.deepcopy(dense)
    quantize_model(model, method="gptq", calibration=[batch() for _ in range(8)])
    assert not any(type(module) is nn.Linear for module in model.modules())
    true, found = dense(**inputs).sample, model(**inputs).sample
    assert found.dist(true) < searched(**inputs).sample.dist(true)
    torch.testing.assert_close(found, with_dequantized_weights(dense, model)(**inputs).sample)

    save(model, tmp_path)
    with torch.device("meta"):
        loaded = type(model).from_config(type(model).load_config(tmp_path))
    assert torch.equal(load(loaded, tmp_path)(**inputs).sample, found)


def with_lora(model):
    config = pytest.importorskip("peft").LoraConfig(
        r=4, target_modules=["to_q", "to_out.0", "proj_mlp"], init_lora_weights=False
    )
    torch.manual_seed(1)
    model.add_adapter(config)
    return model


def test_a_lora_on_flux_gives_what_it_does_on_the_dequantized_model(tmp_path):
    dense, inputs = flux(), flux_batch()
    model = quantize_model(copy.deepcopy(dense))
    with_lora(with_dequantized_weights(dense, model)).save_lora_adapter(tmp_path)
    model.load_lora_adapter(tmp_path, prefix=None, use_safetensors=True)
    results = []
    for each in model, dense:
        adapter = [p.requires_grad_() for name, p in each.named_parameters() if "lora_" in name]
        y = each(**inputs).sample
        results.append((y, torch.autograd.grad(y.square().mean(), adapter)))
    torch.testing.assert_close(*results)


@torch.no_grad()
def test_an_adapter_that_is_there_already_stays_in_floats():
    model, inputs = with_lora(flux()), flux_batch()
    dense = copy.deepcopy(model)
    layer = quantize_model(model).transformer_blocks[0].attn.to_q
    assert (type(layer.base_layer), type(layer.lora_A.default)) == (NVFP4Linear, nn.Linear)
    expected = with_dequantized_weights(dense, model)(**inputs).sample
    torch.testing.assert_close(model(**inputs).sample, expected)


def test_a_float_model_with_the_same_config_is_not_declared_quantized():
    config = transformers.GPT2Config(vocab_size=8, n_embd=64, n_layer=1, n_head=2)
    model, other = (transformers.GPT2LMHeadModel(config) for _ in range(2))
    quantize_model(model)
    assert model.transformer.config is model.config
    assert model.config.quantization_config["quant_method"] == "nvfp4_tl"
    assert not hasattr(other.config, "quantization_config")


def test_rotary_tables_that_to_empty_left_are_computed_again(tmp_path):
    model = quantize_model(AutoModelForCausalLM.from_pretrained(write_tiny(tmp_path / "tiny")))
    model.save_pretrained(tmp_path / "saved")
    empty = AutoModelForCausalLM.from_pretrained(tmp_path / "tiny")
    empty.model.rotary_emb.inv_freq.fill_(torch.nan)
    tokens = torch.arange(8)[None]
    assert torch.equal(load(empty, tmp_path / "saved")(tokens).logits, model(tokens).logits)


@pytest.mark.parametrize("architecture", ["HYV4ForCausalLM", "Inkling2ForCausalLM"])
def test_a_family_whose_renaming_would_catch_quantized_tensors(architecture, tmp_path):
    if not hasattr(transformers, architecture):
        pytest.skip(f"transformers {transformers.__version__} lacks it")
    architectures.write_tiny(tmp_path / "tiny", architecture)
    model = quantize_model(AutoModelForCausalLM.from_pretrained(tmp_path / "tiny"))
    model.save_pretrained(tmp_path / "saved")
    again, tokens = AutoModelForCausalLM.from_pretrained(tmp_path / "saved"), torch.arange(8)[None]
    assert torch.equal(again(tokens).logits, model(tokens).logits)
