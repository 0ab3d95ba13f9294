"""Quantized output heads, and the draft model of speculative decoding."""

from functools import partial

import pytest
import torch

from nvfp4_linear.checkpoint.modelopt import ModelOpt
from nvfp4_linear.quantize import quantize
from tests.integration import engine
from tests.integration.checkpoints import (
    COMMON,
    TOLERANCE,
    assert_matches_model,
    dequantized_model,
    edited,
    write_original,
    write_quantized,
)
from tests.integration.engine import FLAG
from tests.integration.other_tools import assert_matches_its_tool
from tests.nvfp4_linear.checkpoint.samples import OTHER_TOOLS
from tests.weight_tools.support import write_model
from weight_tools.model.checkpoint import Checkpoint
from weight_tools.storage.source import Source

HEAD = {"additional_config": {"nvfp4_tl": {"quantize_lm_head": True}}}
SHORTLIST = {"additional_config": {"nvfp4_tl": {"head": "shortlist"}}}


def with_quantized_head(model):
    model.lm_head.weight = torch.nn.Parameter(quantize(model.lm_head.weight).dequantize())
    return model


@pytest.mark.parametrize("family", ["qwen3", "llama"])
def test_a_head_is_quantized_on_request_and_alike_on_two_ranks(run, tmp_path, port, family):
    """Llama's is tied to the embeddings. vLLM pads both with rows of zeros."""
    floats = write_original(tmp_path / "floats", family, vocab_size=150, intermediate_size=160)
    folder = write_quantized(floats, tmp_path / "nvfp4")
    expected = with_quantized_head(dequantized_model(folder))
    ranks = (partial(engine.serve_as_rank, folder, rank, 2, port, **HEAD) for rank in (0, 1))
    for outcome in run.together(*ranks):
        answer, held = outcome.value
        assert_matches_model(answer, expected)
        assert held["lm_head.weight"].is_floating_point() == (family == "llama")


@pytest.mark.parametrize(
    ("family", "name"), [("qwen3", "lm_head.weight"), ("llama", "model.embed_tokens.weight")]
)
def test_a_quantized_head_follows_a_reload(run, quantized, tmp_path, family, name):
    with edited(quantized(family), tmp_path) as (tensors, _):
        tensors[name] = tensors[name].flip(0)
    answer = run(engine.serve_after_reloading, tmp_path, quantized(family), **HEAD).value
    assert_matches_model(answer, with_quantized_head(dequantized_model(quantized(family))))


@pytest.mark.parametrize("family", ["qwen3", "llama"])
def test_a_shortlist_scores_the_best_tokens_exactly_on_two_ranks(run, tmp_path, port, family):
    """The rest keep their rough scores, which shift every log-probability alike."""
    floats = write_original(tmp_path / "floats", family, vocab_size=1500, intermediate_size=160)
    folder = write_quantized(floats, tmp_path / "nvfp4")
    ranks = (partial(engine.serve_as_rank, folder, rank, 2, port, **SHORTLIST) for rank in (0, 1))
    for outcome in run.together(*ranks):
        (tokens, logprobs), _ = outcome.value
        logits = dequantized_model(folder)(input_ids=torch.tensor([tokens])).logits[0].detach()
        shifts = (logprobs - logits).gather(1, logits.argsort(descending=True))
        errors = (shifts - shifts[:, :1]).abs()
        assert errors[:, :200].max() < TOLERANCE < errors[:, -200:].mean()


def test_a_model_that_offers_no_head_is_refused(run, quantized):
    refusal = run(engine.load, quantized("gpt_oss"), **HEAD).refusal
    assert "quantize_lm_head is set, but vLLM's gpt_oss model has no output head" in refusal


def test_another_tools_quantized_head_and_embeddings(run, tmp_path):
    with edited(OTHER_TOOLS / "modelopt_w4a16", tmp_path) as (tensors, config):
        for layer in "lm_head", "model.embed_tokens":
            stored = ModelOpt.stored_weight(quantize(tensors[f"{layer}.weight"]))
            tensors |= {f"{layer}.{kind}": tensor for kind, tensor in stored.items()}
        config["quantization_config"]["ignore"] = []
    (tmp_path / "hf_quant_config.json").unlink()
    assert_matches_its_tool(run(engine.serve, tmp_path, **FLAG).value[0], tmp_path)
    assert "needs a 16-bit head" in run(engine.load, tmp_path, **FLAG, **SHORTLIST).refusal


def load_as_a_draft(target, draft):
    """As vLLM's speculator loads it. The runner for CPUs without Triton cannot speculate."""
    from vllm.config import ModelConfig, replace, set_current_vllm_config
    from vllm.model_executor.model_loader import get_model

    llm = engine.start(target)
    settings = {name: engine.SMALL[name] for name in ("dtype", "enforce_eager", "max_model_len")}
    model_config = ModelConfig(str(draft), skip_tokenizer_init=True, **settings)
    config = replace(llm.llm_engine.vllm_config, model_config=model_config, quant_config=None)
    with set_current_vllm_config(llm.llm_engine.vllm_config):
        model = get_model(vllm_config=config, prefix="draft_model")
    return {name: tensor.data.clone() for name, tensor in model.state_dict().items()}


def test_a_draft_loads_beside_its_target_as_it_does_alone(run, original, quantized, tmp_path):
    draft = write_quantized(original("qwen3_moe"), tmp_path / "draft", ["layers.0.self_attn"])
    held = run(load_as_a_draft, quantized("qwen3_moe"), draft).value
    torch.testing.assert_close(held, run(engine.load, draft).value, atol=0, rtol=0)


def eagle3_layers(target, draft):
    """What each quantized linear of an EAGLE3 draft multiplies by."""
    model = engine.load_draft(engine.start(target), draft, method="eagle3")
    return {
        name.rpartition(".")[2]: layer(torch.eye(layer.input_size))[0].T
        for name, layer in model.named_modules()
        if hasattr(layer, "weight_scale_2")
    }


@pytest.mark.parametrize(("block", "target"), [("layers.0", "quantized"), ("midlayer", "original")])
def test_an_eagle3_draft(run, request, tmp_path, block, target):
    """vLLM numbers its block after the target's. Its attention also reads the embeddings."""
    shapes = {f"self_attn.{letter}_proj": (128, 256) for letter in "qkv"}
    shapes |= {f"mlp.{leaf}_proj": (128, 128) for leaf in ("gate", "up", "down")}
    shapes |= {"self_attn.o_proj": (128, 128), "hidden_norm": (128,)}
    shapes |= {"input_layernorm": (128,), "post_attention_layernorm": (128,)}
    shapes = {f"layers.0.{name}": shape for name, shape in shapes.items()}
    shapes |= {"fc": (128, 384), "norm": (128,), "lm_head": (128, 128)}
    config = COMMON | {"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama"}
    config |= {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
    tensors = {f"{name}.weight": torch.randn(shape) for name, shape in shapes.items()}
    floats = write_model(tmp_path / "floats", tensors, config | {"draft_vocab_size": 128})
    draft = write_quantized(floats, tmp_path / "draft", ["o_proj"])
    checkpoint = Checkpoint.open(Source.find(str(draft)))
    weights = {name.split(".")[-1][:-5]: checkpoint.dequantize(name) for name in checkpoint.layers}
    expected = {
        f"{fused}_proj": torch.cat([weights[part] for part in parts])
        for fused, parts in [("qkv", "qkv"), ("gate_up", ["gate", "up"]), ("down", ["down"])]
    }
    with edited(draft, draft) as (tensors, config):
        for name in list(tensors):
            tensors[name.replace("layers.0", block)] = tensors.pop(name)
        settings = config["quantization_config"]
        settings["ignore"] = [name.replace("layers.0", block) for name in settings["ignore"]]
    found = run(eagle3_layers, request.getfixturevalue(target)("qwen3"), draft).value
    torch.testing.assert_close(found, expected)
