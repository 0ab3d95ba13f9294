"""What a model's release has and transformers does not save, where vLLM needs it."""

import json
import re
import shutil

import transformers
from transformers.models.auto.feature_extraction_auto import FEATURE_EXTRACTOR_MAPPING
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING

from tests.integration.architectures import HIDDEN, SIGMOID
from tests.integration.checkpoints import edited


def _ernie_vl(config):
    """Its own code has one flat config, with a number for text and one for images."""
    text = config["text_config"]
    return (
        text
        | {"model_type": config["model_type"], "moe_num_experts": [text["moe_num_experts"]] * 2}
        | {"moe_layer_start_index": [1, 1], "moe_layer_end_index": [3, 3], "moe_layer_interval": 1}
        | {"pixel_hidden_size": HIDDEN, "spatial_conv_size": 2, "temporal_conv_size": 2}
        | {"use_temporal_conv": True, "im_patch_id": config["image_token_id"]}
        | {"rope_parameters": text["rope_parameters"] | {"mrope_section": [22, 22, 20]}}
        | {"vision_config": {"embed_dim": HIDDEN, "mlp_ratio": 1.5}}
    )


def _mimo(config):
    return {
        "hybrid_layer_pattern": [int("sliding" in kind) for kind in config["layer_types"]],
        "moe_layer_freq": [int(kind == "sparse") for kind in config["mlp_layer_types"]],
        "layernorm_epsilon": config["rms_norm_eps"],
        "sliding_window_size": config["sliding_window"],
        "swa_head_dim": config["head_dim"],
        "swa_v_head_dim": config["v_head_dim"],
        "swa_num_attention_heads": config["num_attention_heads"],
        "swa_num_key_value_heads": 2 * config["num_key_value_heads"],
        "add_swa_attention_sink_bias": True,
    }


def _sparse_attention(config):
    return {"first_k_dense_replace": config["mlp_layer_types"].count("dense")} | SIGMOID


# By model type: the settings, or a function that works them out from the saved ones.
_SETTINGS = {
    "ernie4_5_vl_moe": _ernie_vl,
    "mimo_v2_flash": _mimo,
    "phimoe": {"architectures": ["PhiMoEForCausalLM"]},
    **dict.fromkeys(("deepseek_v32", "glm_moe_dsa"), _sparse_attention),
    "deepseek_v4": {"topk_method": "noaux_tc"},
    "glm5_next": {
        "text_config": {"mhc": True, "mla_use_nope": True}
        | {"indexer_rope_interleave": True, "num_nextn_predict_layers": 0}
        | SIGMOID
    },
    "kimi_linear": {"mla_use_nope": True, "first_k_dense_replace": 1}
    | {
        "linear_attn_config": {"kda_layers": [1, 2, 3], "full_attn_layers": [4]}
        | {"head_dim": 32, "num_heads": 2, "short_conv_kernel_size": 4}
    },
    "step3p7": {
        "text_config": {"architectures": ["Step3p5ForCausalLM"], "num_attention_groups": 2}
        | {"moe_layers_enum": "3", "moe_num_experts": 4, "moe_top_k": 2, "need_fp32_gate": True}
        | {"use_moe_router_bias": True, "norm_expert_weight": True, "rope_theta": 1e4}
        | {"moe_router_activation": "sigmoid", "use_head_wise_attn_gate": True}
        | {"att_impl_type": "GQA"}
    },
    "muse_spark": {"text_config": {"num_shared_experts": 0}},
    "moss_transcribe_diarize": {"audio_config": {"scale_embedding": False}},
}
# Settings that transformers drops as it reads them.
OVERRIDES = {
    "step3p7": {
        "vision_config": {"output_dim": None, "width": HIDDEN, "heads": 2, "layers": 1}
        | {"use_abs_posemb": True, "use_cls_token": False, "use_rope2d": True}
        | {"use_ln_pre": True, "use_ln_post": False, "ls_init_value": 0.1}
    }
}
# By model type: the release's names for tensors, where transformers saves them under others.
_NAMES = {
    "deepseek_v4": {r"^model\.embed_tokens": "embed", r"^model\.hc_head\.hc_": "hc_head_"}
    | {r"^model\.": "", r"attn\.norm": "attn.kv_norm"},
    "olmo_hybrid": {"attention_layer_norm": "input_layernorm"}
    | {"feedforward_layer_norm": "post_attention_layernorm"},
    "kimi_linear": {r"block_sparse_moe(?=\.\w+_proj)": "mlp"},
}
_MARKED = "image image_start image_end image_wrapper boi eoi eof audio boa eoa pad"
_MARKERS = {f"{name}_token": f"<{name}>" for name in _MARKED.split()}


def as_released(source, folder):
    """A copy of a tiny model, with those settings, and a default processor for its towers."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    kind = type(transformers.AutoConfig.from_pretrained(source))
    parts = {}
    if kind in IMAGE_PROCESSOR_MAPPING:
        parts["image_processor"] = next(filter(None, IMAGE_PROCESSOR_MAPPING[kind].values()))
    if kind in FEATURE_EXTRACTOR_MAPPING:
        parts["feature_extractor"] = FEATURE_EXTRACTOR_MAPPING[kind]
    if parts:
        defaults = {name: json.loads(part().to_json_string()) for name, part in parts.items()}
        (folder / "processor_config.json").write_text(json.dumps(defaults))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=_MARKERS)
    tokenizer.add_tokens(["\n" * count for count in (2, 3, 4)])  # Gemma 3n looks these up
    tokenizer.save_pretrained(folder)
    config = json.loads((path := folder / "config.json").read_text())
    settings = _SETTINGS.get(config["model_type"], {})
    for key, value in (settings(config) if callable(settings) else settings).items():
        config[key] = config.get(key, {}) | value if isinstance(value, dict) else value
    path.write_text(json.dumps(config))
    with edited(folder, folder) as (tensors, _):
        for name in list(tensors):
            tensors[released(config["model_type"], name)] = tensors.pop(name)
    return folder


def released(model_type, name):
    for saved, its_own in _NAMES.get(model_type, {}).items():
        name = re.sub(saved, its_own, name)
    return name
