"""Experts that are stacked in 3-D tensors, and quantized tensors that no layer of ours takes."""

import json

import pytest
import torch
from safetensors.torch import save_file

from tests.integration import engine
from tests.integration.checkpoints import assert_matches_model, dequantized_model, edited
from tests.integration.engine import FLAG
from tests.nvfp4_linear.checkpoint.layouts import encode, stack
from weight_tools.rewrite.from_nvfp4 import convert_checkpoint

BLOCK = "model.layers.0"
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}


def write_step(folder, change):
    """A Step 3.5 with NVFP4 experts. Its loading code passes over whatever it does not know."""
    config = {"architectures": ["Step3p5ForCausalLM"], "model_type": "step3p5", "vocab_size": 128}
    config |= {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 32}
    config |= {"num_attention_heads": 2, "num_attention_groups": 2, "max_position_embeddings": 64}
    config |= {"moe_num_experts": 4, "moe_top_k": 2, "moe_intermediate_size": 32}
    config |= {"share_expert_dim": 32, "moe_layers_enum": "0", "use_moe_router_bias": True}
    config |= {"need_fp32_gate": True, "norm_expert_weight": True, "rope_theta": 1e4}
    config |= {"moe_router_activation": "sigmoid", "tie_word_embeddings": False}
    leaves = {"gate_proj": (32, 64), "up_proj": (32, 64), "down_proj": (64, 32)}
    shapes = {"input_layernorm": (64,), "post_attention_layernorm": (64,), "moe.gate": (4, 64)}
    shapes |= {f"self_attn.{x}_proj": (64, 64) for x in "qkvo"}
    shapes |= {f"self_attn.{x}_norm": (32,) for x in "qk"}
    shapes |= {f"share_expert.{leaf}": shape for leaf, shape in leaves.items()}
    shapes = {f"{BLOCK}.{layer}": shape for layer, shape in shapes.items()}
    shapes |= {"model.embed_tokens": (128, 64), "lm_head": (128, 64), "model.norm": (64,)}
    torch.manual_seed(0)
    tensors = {f"{layer}.weight": torch.randn(shape) / 8 for layer, shape in shapes.items()}
    tensors[f"{BLOCK}.moe.router_bias"] = torch.zeros(4)
    for expert in range(4):
        for leaf, shape in leaves.items():
            layer = f"{BLOCK}.moe.experts.{expert}.{leaf}"
            tensors |= encode(layer, torch.randn(shape) * (1 + expert) / 8, "modelopt")[0]
    folder.mkdir()
    save_file(change(tensors), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": MODELOPT}))
    return folder


def test_steps_stacks_give_what_its_single_experts_do(run, tmp_path):
    single = write_step(tmp_path / "single", dict)
    stacked = write_step(tmp_path / "stacked", lambda tensors: stack(tensors, "{parent}.{leaf}"))
    (answer, held), expected = (run(engine.serve, f, **FLAG).value for f in (stacked, single))
    torch.testing.assert_close((answer, held), expected, atol=0, rtol=0)
    assert held[f"{BLOCK}.moe.experts.routed_experts.w2_weight"].dtype == torch.uint8


@pytest.mark.parametrize(
    ("target", "pattern", "fuses"),
    [
        ("modelopt", "{parent}.experts.{leaf}", True),
        ("compressed-tensors", "{parent}.{leaf}", False),
    ],
)
def test_stacks_that_the_models_own_code_does_not_know(
    run, quantized, tmp_path, target, pattern, fuses
):
    convert_checkpoint(str(quantized("qwen2_moe")), tmp_path / "out", target)
    with edited(tmp_path / "out", tmp_path / "out") as (tensors, _):
        stack(tensors, pattern, fuses)
    answer = run(engine.ask, tmp_path / "out", **FLAG).value
    assert_matches_model(answer, dequantized_model(quantized("qwen2_moe")))


def test_a_quantized_layer_that_vllm_holds_in_floats_is_refused(run, tmp_path):
    router = f"{BLOCK}.moe.gate"
    folder = write_step(tmp_path / "step", dict)
    with edited(folder, folder) as (tensors, _):
        tensors |= encode(router, tensors[f"{router}.weight"], "fp8")[0]
    refusal = run(engine.load, folder, **FLAG).refusal
    assert f"{router}.weight (float8_e4m3fn [4, 64]) is quantized, but vLLM" in refusal


def what_can_be_copied_into_floats():
    from nvfp4_tl.vllm.casts import uncastable

    fp8 = uncastable("fc.weight", torch.ones(4, 8).to(torch.float8_e4m3fn))
    codes = uncastable("fc.weight", torch.ones(4, 8, dtype=torch.uint8))
    for tensor in fp8, fp8.float().T.T, codes, torch.cat(codes.chunk(2)), codes[None].unbind()[0]:
        with pytest.raises(ValueError, match=r"fc\.weight .* is quantized"):
            torch.empty(4, 8).copy_(tensor)
    torch.empty(4, 8, dtype=torch.uint8).copy_(codes)
    return torch.empty(4, 8).copy_(fp8.float() * 2)


def test_only_a_model_that_dequantizes_may_make_floats_of_them(run):
    assert (run(what_can_be_copied_into_floats).value == 2).all()
