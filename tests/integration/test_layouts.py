"""Folders whose names or precisions are unusual, from `weight_tools` to a real engine."""

import json

import pytest
import tokenizers
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

import nvfp4_tl.transformers  # noqa: F401
from nvfp4_linear import NVFP4Error
from nvfp4_linear.checkpoint.modelopt import MIXED
from tests.integration import engine
from tests.integration.architectures import write_tiny
from tests.integration.checkpoints import (
    PROMPT,
    TOLERANCE,
    assert_matches_model,
    dequantized_model,
    edited,
    read,
    write_original,
    write_quantized,
)
from tests.integration.engine import FLAG
from tests.integration.release_files import as_released
from tests.nvfp4_linear.checkpoint.layouts import encode
from weight_tools.model.checkpoint import Checkpoint
from weight_tools.model.faults import verify_checkpoint
from weight_tools.model.summary import summarize
from weight_tools.rewrite.from_nvfp4 import convert_checkpoint
from weight_tools.storage.source import Source

MISTRAL_NAMES = {
    "model.embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "model.": "",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{x}_proj": f"attention.w{x}" for x in "qkvo"},
    **{f"mlp.{x}_proj": f"feed_forward.w{n}" for x, n in (("gate", 1), ("down", 2), ("up", 3))},
}


def write_consolidated(llama, folder):
    tensors = {}
    for name, tensor in read(llama)[0].items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # rotary pairs become neighbours
            tensor = tensor.unflatten(0, (-1, 2, 16)).transpose(1, 2).flatten(0, 2)
        for theirs, mistrals in MISTRAL_NAMES.items():
            name = name.replace(theirs, mistrals)
        tensors[name] = tensor
    params = {"dim": 72, "hidden_dim": 200, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2}
    params |= {"head_dim": 32, "vocab_size": 128, "norm_eps": 1e-6, "rope_theta": 1e4}
    folder.mkdir()
    save_file(tensors, folder / "consolidated.safetensors")
    (folder / "params.json").write_text(json.dumps(params | {"max_position_embeddings": 64}))
    return folder


def test_mistrals_own_layout(run, tmp_path):
    plain = {"attention_bias": False, "mlp_bias": False, "tie_word_embeddings": False}
    llama = write_original(tmp_path / "llama", "llama", **plain)
    ignore = ["layers.1.*.w2", "layers.1.*.down_proj"]
    ours = write_quantized(write_consolidated(llama, tmp_path / "bf16"), tmp_path / "q", ignore[:1])
    assert {path.name for path in ours.iterdir()} == {"consolidated.safetensors", "params.json"}
    assert verify_checkpoint(str(ours)).faults == []
    expected = dequantized_model(write_quantized(llama, tmp_path / "twin", ignore[1:]))
    assert_matches_model(run(engine.ask, ours).value, expected)
    with pytest.raises(NVFP4Error, match=r"attention\.wk cannot be converted: in Mistral's layout"):
        convert_checkpoint(str(ours), tmp_path / "out", "compressed-tensors")
    tensors = load_file(ours / "consolidated.safetensors")
    del tensors["layers.1.ffn_norm.weight"]
    save_file({name: x.clone() for name, x in tensors.items()}, ours / "consolidated.safetensors")
    assert [fault.layer for fault in verify_checkpoint(str(ours)).faults] == ["layers.1.ffn_norm"]


def test_a_language_model_without_the_model_prefix(run, original, quantized, tmp_path):
    with edited(quantized("qwen3_moe"), tmp_path) as (tensors, config):
        for named in tensors, config["quantization_config"]["in_features"]:
            for name in list(named):
                named[name.removeprefix("model.")] = named.pop(name)
    assert_matches_model(run(engine.ask, tmp_path).value, dequantized_model(quantized("qwen3_moe")))
    assert 0 < summarize(str(tmp_path), str(original("qwen3_moe"))).weight_error < 0.1


def test_names_without_the_model_prefix(run, original, tmp_path):
    with edited(original("qwen3"), tmp_path / "bare") as (tensors, _):
        for name in list(tensors):
            tensor = tensors.pop(name)
            tensors |= {name.removeprefix("model."): tensor} if name != "lm_head.weight" else {}
    folder = write_quantized(tmp_path / "bare", tmp_path / "nvfp4", ["layers.1.mlp.down_proj"])
    assert verify_checkpoint(str(folder)).faults == []
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    held = run(engine.load, folder, runner="pooling", skip_tokenizer_init=False).value
    down = [held[f"model.layers.{block}.mlp.down_proj.weight"].dtype for block in (0, 1)]
    assert down == [torch.uint8, torch.float32]


def test_fp8_of_each_kind_reaches_vllms_methods_under_quant_method_fp8(run, tmp_path):
    styles = {"0.self_attn": "fp8 of deepseek-v4", "1.self_attn": "mxfp8", "1.mlp": "fp8 by row"}
    floats = write_original(
        tmp_path / "floats", "qwen3", intermediate_size=128, num_key_value_heads=4
    )
    with edited(floats, tmp_path / "mixed") as (tensors, config):
        for layer in [name.removesuffix(".weight") for name in tensors if "_proj" in name]:
            style = styles.get(layer.removeprefix("model.layers.").rpartition(".")[0], "modelopt")
            tensors |= encode(layer, tensors[f"{layer}.weight"], style)[0]
        config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    held = run(engine.loaded_floats, tmp_path / "mixed", **FLAG).value
    for layer, stored, loaded in [
        ("model.layers.0.self_attn.o_proj", "scale", "weight_scale_inv"),
        ("model.layers.1.self_attn.o_proj", "weight_scale", "weight_scale"),
        ("model.layers.1.mlp.down_proj", "weight_scale", "weight_scale"),
    ]:
        assert torch.equal(held[f"{layer}.weight"], tensors[f"{layer}.weight"].float())
        assert torch.equal(held[f"{layer}.{loaded}"], tensors[f"{layer}.{stored}"].float())


def test_nvidias_deepseek_v4(run, tmp_path):
    """Under its release's names, with FP8 attention and a draft head that is MXFP4."""
    tiny = write_tiny(tmp_path / "tiny", "DeepseekV4ForCausalLM")
    with edited(as_released(tiny, tmp_path / "dense"), tmp_path / "dense") as (dense, _):
        tensors = dense | encode("mtp.0.ffn.experts.0.w1", torch.ones(64, 128), "mxfp4")[0]
        for layer in [name.removesuffix(".weight") for name in dense]:
            if layer.endswith((".wo_a", ".wo_b", ".wq_b")) or ".experts." in layer:
                style = "modelopt" if ".experts." in layer else "fp8 of deepseek-v4"
                stored, dense[f"{layer}.weight"] = encode(layer, dense[f"{layer}.weight"], style)
                tensors |= stored
    with edited(tmp_path / "dense", folder := tmp_path / "nvidia") as (stored, config):
        stored |= tensors
        recipes = {"layers.0.ffn.experts": {"quant_algo": "NVFP4"}}
        config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
        config["quantization_config"] |= {"quant_algo": MIXED, "quantized_layers": recipes}
    assert verify_checkpoint(str(folder)).faults == []
    found, expected = (
        AutoModelForCausalLM.from_pretrained(each, dtype=torch.float32)(torch.tensor([PROMPT]))
        for each in (folder, tmp_path / "dense")
    )
    torch.testing.assert_close(found.logits, expected.logits, atol=TOLERANCE, rtol=0)

    held, block = run(engine.loaded_floats, folder, **FLAG).value, "layers.2"
    experts = held[f"model.{block}.ffn.experts.routed_experts.w13_weight"]
    assert torch.equal(experts[3, 64:], dense[f"{block}.ffn.experts.3.w3.weight"])
    for own, stored in ("weight", "weight"), ("weight_scale_inv", "scale"):
        layer = f"{block}.attn.wo_a"
        assert torch.equal(held[f"model.{layer}.{own}"], tensors[f"{layer}.{stored}"].float())


def schemes_of_mixtures(folder, names):
    from nvfp4_tl.vllm.layers import Layers

    layers = Layers(Checkpoint.open(Source.find(str(folder))).index)
    found = [(layers.mixture(n, "gate_proj", 4).scheme, layers.claim([f"{n}_gate"])) for n in names]
    return [(str(experts), str(router)) for experts, router in found]


def test_experts_that_vllm_deals_out_to_two_layers_are_nvfp4_in_both(run, tmp_path):
    original = write_tiny(tmp_path / "ernie", "Ernie4_5_VLMoeForConditionalGeneration")
    names = "model.layers.1.mlp.text_experts", "model.layers.1.mlp.vision_experts"
    found = run(schemes_of_mixtures, write_quantized(original, tmp_path / "nvfp4"), names).value
    assert found == [("NVFP4 W4A16", "unquantized")] * 2


def schemes_at_load(groups):
    from nvfp4_tl.vllm.claim import claimed_index
    from nvfp4_tl.vllm.layers import Layers

    layers = Layers(claimed_index({}, None, {}, "model", None))
    return [str(layers.claim(group)) for group in groups]


def test_quantizing_at_load_follows_the_policy_and_spares_a_fused_layer_whole(run):
    mixer = "model.layers.0.linear_attn"
    spared = [f"{mixer}.in_proj_ba"], ["mtp.fc"], [f"{mixer}.q_proj", f"{mixer}.b_proj"]
    spared += (["model.layers.0.attn.wo_a"],)
    found = run(schemes_at_load, [[f"{mixer}.in_proj_qkvz"], *spared]).value
    assert found == ["NVFP4 W4A16", *["unquantized"] * 4]
