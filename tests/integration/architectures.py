"""A tiny random model of any architecture in transformers, made by shrinking its default config."""

import copy
import itertools
import re

import torch
import transformers

from tests.weight_tools.tiny import write_tokenizer

VOCABULARY, BLOCKS, HIDDEN = 256, 4, 128
MOST_WEIGHTS = 30_000_000
_SPECIAL = 200  # the first of the tokens that stand for images and the like

# The most that each setting may be, by the first pattern that matches its name.
_CAPS = {
    r"(unpadded_|ngram_)?vocab_size\w*|codebook_size": VOCABULARY,
    r"num_hidden_layers|n_layer": BLOCKS,
    r"(conf_num_hidden|encoder|num|n)_layers|depth": 2,
    r"max_position_embeddings|n_positions|model_max_length": 4096,
    r"num_experts_per_tok(en)?|moe_k|moe_topk|top_k_experts|zero_expert_num": 2,
    r"\w*(num|n)_(\w+_)?experts": 4,
    r"n_group|topk_group|first_k_dense_replace|(mamba_)?n_groups": 1,
    r"\w*heads?|num_query_groups|o_groups|num_attention_heads_per_layer": 2,
    r"(swa_|attention_|global_)?head_dim|rotary_dim": 64,
    r"linear_\w*head_dim|\w*(state_size|d_state)|hidden_size_per_layer_input": 32,
    r"[qo]_lora_rank|\w*(moe|expert)\w*_(size|dim)|router_hidden_size": 64,
    r"\w*(intermediate_size|ffn_dim|ffn_hidden_size)\w*": 192,
    r"\w*(hidden_(size|dim)|embed(_proj)?_dim|(projection|input|output)_dim)": HIDDEN,
    r"d_model|n_embd|adapter_(in_dim|out_dim|input_size)": HIDDEN,
    r"(mamba_)?chunk_size": 16,
}
# What the rules above get wrong, or a default config lacks and released ones have, by model type.
_ONE_HEAD = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": HIDDEN}  # for M-RoPE
_HYBRID = ["linear_attention", "full_attention"] * 2
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
SIGMOID = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_LFM = {"layer_types": ["conv", "full_attention"] * 2}
_TOWER = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
_CHANGES = {
    **dict.fromkeys(("cosmos3_edge_text", "ernie4_5_vl_moe_text"), _ONE_HEAD),
    **dict.fromkeys(("paddleocr_vl_text", "qwen2_5_omni_text"), _ONE_HEAD),
    **dict.fromkeys(("qwen2_5_vl_text", "qwen2_vl_text"), _ONE_HEAD),
    "cohere_compass_text": _ONE_HEAD
    | {"rope_parameters": {"full_attention": _ROPE}, "tie_word_embeddings": True},
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "deepseek_v3": SIGMOID,
    "cohere_compass": {"tie_word_embeddings": True},
    "gemma4": {"vision_config": _TOWER},
    "gemma4_unified": {"vision_config": {"mm_embed_dim": 64, "output_proj_dims": 64}},
    "glm4_moe": {"head_dim": 64},
    "glm4_moe_lite": SIGMOID | {"first_k_dense_replace": 1},
    "hy_v3": {"first_k_dense_replace": 1, "expert_hidden_dim": 64, "route_norm": True}
    | {"qk_norm": True},
    "longcat_flash": {"mla_scale_q_lora": True, "mla_scale_kv_lora": True}
    | {"zero_expert_type": "identity"},
    "minimax_m2": {"rotary_dim": 64, "scoring_func": "sigmoid", "use_routing_bias": True},
    "muse_glimmer": {"out_hidden_size": 4 * HIDDEN},
    "deepseek_v2": {"num_experts_per_tok": 2, "n_group": 1, "topk_group": 1},
    "diffusion_gemma_text": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64},
    "deepseek_v4": {"head_dim": 512},
    "dory": {"n_input_layers": 2, "n_recurrent_layers": 2, "n_output_layers": 2}
    | {"num_hidden_layers": 6, "layer_types": ["full_attention", "mlp"] * 3},
    "dots3_note_text": {"per_layer_config": {}, "layer_types": ["indexed_attention"] * 4},
    "emu3_vqgan": {"base_channels": 32},
    "glm4v_moe_text": _ONE_HEAD | {"use_qk_norm": False},
    "falcon": {"ffn_hidden_size": 4 * HIDDEN},
    "hunyuan_vl_text": _ONE_HEAD | {"rope_parameters": _ROPE | {"mrope_section": [16] * 4}},
    "qwen2_5_omni_thinker": {"vision_start_token_id": 250},
    # transformers cannot tell which way a square stack of its experts lies.
    "qwen3_vl_moe_text": {"moe_intermediate_size": 96, "norm_topk_prob": True},
    "vibevoice_acoustic_tokenizer_encoder": {"num_filters": 2},
    "emu3": {"vocabulary_map": {"<image>": 250, "<|extra_200|>": 251}},
    "falcon_h1": {"mamba_d_ssm": HIDDEN, "mamba_d_head": 64},
    "gemma3n_vision": {"model_args": {"channel_multiplier": 0.05}},
    "gemma3n_text": {
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    },
    "gemma4_text": {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
    | {"moe_intermediate_size": 64},
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/7"}
    | {"spatial_target_layers": [0, 1, 2, 3]},
    "granitemoehybrid": {"mamba_n_heads": 4, "mamba_d_head": 64, "layer_types": _HYBRID},
    "hrm_text": {"num_layers_per_stack": 2, "H_cycles": 1, "L_cycles": 2, "L_bp_cycles": [1]}
    | {"num_hidden_layers": 6},
    "inkling_vision": {"patch_size": 4},
    "kolibri1_1": {"index_num_heads": 1, "index_layers": [3], "kv_source_layers": [0, 1, 2, 3]}
    | {"layer_types": ["sliding_attention"] * 3 + ["indexed_attention"]},
    "lfm2": _LFM | {"full_attn_idxs": [1, 3], "conv_dim": HIDDEN, "block_dim": HIDDEN},
    "lfm2_moe": _LFM,
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1, "head_dim": 192},
    "molmo2_adapter": {"vision_feature_layer": [3, 2]},
    "muse_spark": {"out_hidden_size": 4 * HIDDEN},
    "muse_spark_audio": {"hidden_sizes": [16] * 4},
    "olmo_hybrid": {"linear_allow_neg_eigval": False},  # which vLLM has only in Triton
    "phimoe": {"attention_bias": True, "lm_head_bias": True},
    "nemotron": {"num_key_value_heads": 2},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 250},
    "qwen4_exp_text": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 64}
    | {"indexer_budget": 64, "indexer_compress_ratio": 4, "output_gate_type": "sigmoid"}
    | {"ple_layer_ids": [2], "split_ngram_parts": 2, "eos_token_id": _SPECIAL}
    | {"number_of_conv_states": 3},
    "step3p5": {"sliding_window": 512},
    "zamba": {"layers_block_type": ["linear_attention", "hybrid"] * 2},
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"] * 2, "hybrid_layer_ids": [1, 3]},
}
_DRAFT = {  # Gemma 4's, which have no valid default
    "text_config": {"vocab_size": VOCABULARY, "hidden_size": HIDDEN, "intermediate_size": 192}
    | {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    | {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64, "global_head_dim": 64}
    | {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0},
    "backbone_hidden_size": HIDDEN,
}
# A config works these out from its other settings.
_DERIVED = "attention_hidden_size", "attention_head_dim", "mamba_headdim", "kv_channels"


def served_architectures():
    """The decoders that transformers has and vLLM serves. Imports vLLM."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    from vllm.model_executor.models import registry

    def is_left_to_transformers(name):
        model = getattr(transformers, name)
        is_encoder = hasattr(model.config_class, "is_decoder")
        is_dropped = name in registry._PREVIOUSLY_SUPPORTED_MODELS
        return model.is_backend_compatible() and not is_encoder and not is_dropped

    names = {
        *registry._TEXT_GENERATION_MODELS,
        *registry._MULTIMODAL_MODELS,
        *registry._TRANSFORMERS_SUPPORTED_MODELS,
        *filter(is_left_to_transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()),
        *("Gemma2Model", "Gemma3TextModel"),  # with the other decoders that have no head
    }
    models = filter(None, (getattr(transformers, name, None) for name in names))
    decoders = (m for m in models if not getattr(m.config_class, "is_encoder_decoder", False))
    return sorted((model.__name__ for model in decoders), key=str.lower)


def write_tiny(folder, architecture):
    """In bfloat16, with a tokenizer. Every tensor has values that matter."""
    model_class = getattr(transformers, architecture)
    if "Assistant" in architecture:
        settings = copy.deepcopy(_DRAFT)
    else:
        settings = _shrunk(model_class.config_class().to_dict(), itertools.count(_SPECIAL))
    config = model_class.config_class.from_dict(settings)
    with torch.device("meta"):
        sizes = {n: x.numel() for n, x in model_class(config).named_parameters()}
    assert sum(sizes.values()) < MOST_WEIGHTS, f"{max(sizes, key=sizes.get)} is still too large"
    torch.manual_seed(0)
    model = model_class(config)
    for parameter in model.parameters():
        is_matrix = sum(size > 1 for size in parameter.shape) > 1
        start = 0 if is_matrix else parameter.data.nan_to_num().clamp(-4, 4)
        parameter.data = start + 0.08 * torch.randn(parameter.shape)
    model.bfloat16().save_pretrained(folder)
    write_tokenizer(folder)
    return folder


def _shrunk(settings, special):
    blocks = settings.get("num_hidden_layers")
    lists = {k: v for k, v in settings.items() if isinstance(v, list) and len(v) == blocks}
    if lists and blocks > BLOCKS:  # keep the first block of each kind
        kinds = list(zip(*lists.values(), strict=True))
        kept = sorted(sorted(range(blocks), key=lambda at: kinds.index(kinds[at]) != at)[:BLOCKS])
        settings |= {key: [values[at] for at in kept] for key, values in lists.items()}
        if own := settings.get("per_layer_config"):
            numbers = {str(kept.index(int(at))): at for at in own if int(at) in kept}
            settings["per_layer_config"] = {new: own[old] for new, old in numbers.items()}
    if settings.get("head_dim", 0) is None:
        settings["head_dim"] = 64
    if settings.get("tie_word_embeddings") and settings.get("text_config"):  # vLLM looks there
        settings["text_config"]["tie_word_embeddings"] = True
    for key, value in settings.items():
        cap = next((cap for pattern, cap in _CAPS.items() if re.fullmatch(pattern, key)), None)
        if isinstance(value, dict) and key.endswith("config"):
            settings[key] = _shrunk(value, special)
        elif re.search(r"_(id|token_index)$", key) and "layer" not in key and value is not None:
            settings[key] = next(special)
        elif cap and type(value) is int:
            settings[key] = min(value, cap)
        elif cap and isinstance(value, list):
            settings[key] = [min(each, cap) for each in value]
    settings = {key: value for key, value in settings.items() if key not in _DERIVED}
    return settings | _CHANGES.get(settings.get("model_type"), {})
