"""Tiny random checkpoints, ways to change them, and what transformers makes of them."""

import contextlib
import json
import shutil

import torch
from safetensors.torch import load_file, save_file

from nvfp4_linear.checkpoint.experts import released_name, split_experts, stacked_specs
from nvfp4_linear.checkpoint.headers import Spec
from nvfp4_linear.checkpoint.policy import Role
from nvfp4_linear.weight import STORED_NAMES, NVFP4Weight
from weight_tools.model.checkpoint import Checkpoint
from weight_tools.rewrite.from_floats import quantize_checkpoint
from weight_tools.storage.source import Source

VOCABULARY = 128
PROMPT = [5, 17, 99, 3, 64, 64, 120, 7, 41]
TOLERANCE = 2e-3

COMMON = {
    "vocab_size": VOCABULARY,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "head_dim": 32,
    "max_position_embeddings": 64,
}
_MIXTURE = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
}
MODELS = {
    # Native in vLLM. Two ranks share one KV head, and cut down_proj inside a scale word.
    "qwen3": {"hidden_size": 128, "intermediate_size": 160, "num_key_value_heads": 1},
    # Through vLLM's Transformers backend, with biases, a tied head, and rows that end mid-block.
    "llama": {
        "hidden_size": 72,
        "intermediate_size": 200,
        "num_key_value_heads": 2,
        "attention_bias": True,
        "mlp_bias": True,
        "tie_word_embeddings": True,
    },
    # Fused in the checkpoint already.
    "gemma3_text": {"hidden_size": 128, "intermediate_size": 160, "num_key_value_heads": 2},
    "phi3": {
        "hidden_size": 128,
        "intermediate_size": 128,
        "num_key_value_heads": 2,
        "pad_token_id": 0,
        "eos_token_id": 1,
    },
    # Conv1D layers, which vLLM transposes as it loads them.
    "gpt2": {"hidden_size": 128, "activation_function": "gelu", "eos_token_id": 1},
    # Its attention is not called self_attn.
    "gpt_neox": {"hidden_size": 128, "intermediate_size": 128},
    # Native. Rows end mid-block, and two ranks cut the experts' down_proj inside a scale word.
    "qwen3_moe": {
        "hidden_size": 72,
        "moe_intermediate_size": 96,
        "num_key_value_heads": 1,
        "num_experts": 5,
        "num_experts_per_tok": 2,
    },
    # Through the Transformers backend, with a gated shared expert.
    "qwen2_moe": _MIXTURE
    | {"num_experts": 4, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 96},
    # Its experts' layers are called w1, w3 and w2.
    "mixtral": _MIXTURE | {"num_local_experts": 4},
    # Fused under names of its own.
    "granitemoe": _MIXTURE | {"num_local_experts": 4, "head_dim": 16},
    # Interleaved and transposed, with biases and a clamped activation.
    "gpt_oss": _MIXTURE | {"num_local_experts": 4, "sliding_window": 8},
    # The router weights the experts' input.
    "llama4_text": _MIXTURE
    | {"num_local_experts": 4, "num_experts_per_tok": 1, "intermediate_size_mlp": 64}
    | {"no_rope_layers": [0, 0], "attn_temperature_tuning": False},
    # Experts without a gate.
    "nemotron_h": _MIXTURE
    | {"n_routed_experts": 4, "moe_intermediate_size": 96, "hybrid_override_pattern": "*E"}
    | {"moe_shared_expert_intermediate_size": 64},
    # Latent attention, at the sizes that vLLM's CPU backend insists on, and a shared expert.
    "deepseek_v3": _MIXTURE
    | {"n_routed_experts": 8, "moe_intermediate_size": 32, "n_group": 2, "topk_group": 1}
    | {"first_k_dense_replace": 1, "num_key_value_heads": 4, "q_lora_rank": 48, "head_dim": 64}
    | {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 32, "v_head_dim": 32}
    | {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
}
MIXTURES = [name for name, sizes in MODELS.items() if "num_experts_per_tok" in sizes]


def write_original(folder, model_type, **changes):
    """A bfloat16 model in which every tensor, and each part of a fused layer, matters."""
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(model_type, **COMMON | MODELS[model_type] | changes)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    randomize(model).save_pretrained(folder)
    return folder


def randomize(model):
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        mean = 1.0 if "norm" in name else 0.0
        spread = 4.0 if name.endswith("gate_up_proj_bias") else 0.1  # to reach gpt-oss's clamps
        parameter.data.normal_(mean, spread, generator=generator)
    return model


def write_with_tower(folder):
    """A bfloat16 LLaVA, whose layers vLLM renames."""
    from transformers import LlavaConfig, LlavaForConditionalGeneration

    text = {
        "model_type": "qwen3",
        "architectures": ["Qwen3ForCausalLM"],
        **COMMON,
        **MODELS["qwen3"],
    }
    vision = {"model_type": "clip_vision_model", "image_size": 28, "patch_size": 14}
    vision |= {"hidden_act": "gelu"}
    vision |= {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    vision |= {"num_hidden_layers": 2}
    config = LlavaConfig(vision_config=vision, text_config=text, image_token_index=127)
    LlavaForConditionalGeneration(config).bfloat16().save_pretrained(folder)
    return folder


def write_quantized(original, folder, ignore=(), **options):
    quantize_checkpoint(str(original), folder, "search", list(ignore), **options)
    return folder


def write_with_unequal_scales(quantized, folder):
    """The global scales of q : k : v are 1 : 2 : 4, and of gate : up 1 : 2, in the first block."""
    with edited(quantized, folder) as (tensors, _):
        for layer, factor in ("self_attn.k_proj", 2), ("self_attn.v_proj", 4), ("mlp.up_proj", 2):
            tensors[f"model.layers.0.{layer}.weight_scale_2"] *= factor
    return folder


@contextlib.contextmanager
def edited(source, folder):
    """Copy a checkpoint to `folder`, with the changes made to its tensors and its config."""
    if folder != source:
        shutil.copytree(source, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
    tensors, config = read(source)
    yield tensors, config
    contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(contiguous, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))


def read(folder):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    return tensors, json.loads((folder / "config.json").read_text())


def expected_logprobs(quantized, tokens):
    """What transformers gives after each token, in float32, with the dequantized weights."""
    from transformers import AutoConfig, AutoModelForCausalLM

    tensors, config = read(quantized)
    del config["quantization_config"]
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), dtype=torch.float32)
    for name, parameter in model.named_parameters():
        if f"{name}_scale" in tensors:
            stored = (tensors[name.removesuffix("weight") + kind] for kind in STORED_NAMES)
            parameter.data = NVFP4Weight.from_stored(*stored, parameter.shape[1]).dequantize()
        else:
            parameter.data = tensors[name].float()
    with torch.no_grad():
        return model.eval()(torch.tensor([tokens])).logits[0].log_softmax(dim=-1)


def dequantized_model(quantized, changes=None):
    """A float32 model of any family, from any format. transformers does its own renaming.

    `changes` are added to the weights of the layers that they name.
    """
    import transformers

    checkpoint = Checkpoint.open(Source.find(str(quantized)))
    tensors = {name: checkpoint.reader.read(name) for name in checkpoint.index.plain}
    tensors |= {name: x.float() for name, x in tensors.items() if x.is_floating_point()}
    for layer in checkpoint.layers:
        weight = checkpoint.dequantize(layer)
        tensors[f"{layer}.weight"] = (
            weight.T if checkpoint.index.roles[layer] == Role.CONV1D else weight
        )
    for layer, change in (changes or {}).items():
        tensors[f"{layer}.weight"] += change
    for layer in checkpoint.layers:
        tensors[f"{released_name(checkpoint.config, layer)}.weight"] = tensors.pop(
            f"{layer}.weight"
        )
    singles = {name: Spec(tensor.dtype, tuple(tensor.shape)) for name, tensor in tensors.items()}
    fused = stacked_specs(checkpoint.config, singles)
    tensors |= {name: torch.empty(spec.shape) for name, spec in fused.items()}
    for name, view in split_experts(checkpoint.config, fused).items():
        view.cut(tensors[view.tensor][view.expert]).copy_(tensors.pop(name))
    config = transformers.AutoConfig.from_pretrained(quantized)
    del config.quantization_config
    model, report = getattr(transformers, config.architectures[0]).from_pretrained(
        None, config=config, state_dict=tensors, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"]
    return model


def assert_matches_model(answer, model):
    tokens, logprobs = answer
    with torch.no_grad():
        expected = model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0]
    torch.testing.assert_close(logprobs, expected.log_softmax(dim=-1), atol=TOLERANCE, rtol=0)


def assert_matches_transformers(answer, quantized):
    tokens, logprobs = answer
    expected = expected_logprobs(quantized, tokens)
    torch.testing.assert_close(logprobs, expected, atol=TOLERANCE, rtol=0)
