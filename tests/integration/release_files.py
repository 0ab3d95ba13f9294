"""What a model's release has and transformers does not save, where vLLM needs it."""

import json
import re
import shutil

import transformers
from transformers.models.auto.feature_extraction_auto import FEATURE_EXTRACTOR_MAPPING
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING
from transformers.models.auto.video_processing_auto import VIDEO_PROCESSOR_MAPPING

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
    "inkling_mm_model": {
        "text_config": {"local_layer_ids": [0, 1, 2], "final_logit_softcapping": None}
        | dict.fromkeys(("use_embed_norm", "use_gate_bias", "use_global_scale"), True)
        | {"q_bias": False, "o_bias": False, "gate_activation": "sigmoid", "norm_after_topk": True},
        "audio_config": {"decoder_dmodel": HIDDEN, "audio_mode": "dmel", "use_audio_norm": True},
        "vision_config": {"decoder_dmodel": HIDDEN, "vision_encoder_type": "hmlp"}
        | {"n_channels": 3, "use_vision_norm": True},
    },
    "minicpm5_moe": {"architectures": ["MiniCPM5MoEForCausalLM"]},
    "nemotron_h_omni": {"force_image_size": 224, "patch_size": 16, "ps_version": "v2"}
    | {"template": None, "image_tag_type": "internvl"}
    | dict.fromkeys(("norm_mean", "norm_std"), (0.5,) * 3)
    | {"vision_config": {"args": {"model": "vit_small_patch16_224"}}}
    | {"text_config": {"architectures": ["NemotronHForCausalLM"], "dtype": "bfloat16"}},
    "qianfan_ocr": {"force_image_size": 448, "ps_version": "v2", "select_layer": -1},
    "qwen3_omni_moe_thinker": {
        "vision_config": {"image_size": 768, "apply_vit_abs_pos_embed": True}
    },
    "qwen3_asr": {"audio_config": {"conv_chunksize": 500}},
    "dots3_note_text": {"rope_parameters": {"rope_type": "default", "rope_theta": 8e7}} | SIGMOID,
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


def _as_molmos_own(config):
    """Its own code has older names for these settings."""
    if hasattr(config, "vision_config"):  # vLLM first tries this on an empty config
        config.vit_config = config.vision_config
        config.vit_config.update({"image_default_input_size": (378, 378), "image_num_pos": 729})
        config.vit_config.image_patch_size = config.vit_config.patch_size
        config.adapter_config.update({"vit_layers": [3, 2], "pooling_attention_mask": True})
        config.text_config.update({"qkv_bias": False, "use_qk_norm": True})
        config.text_config.update({"layer_norm_eps": 1e-6, "rope_theta": 1e4})
    return config


def _with_tower(**limits):
    """For a model that vLLM cannot build without one."""
    options = {"language_model_only": False, "skip_mm_profiling": True}
    return options | {"limit_mm_per_prompt": limits, "max_num_batched_tokens": 512}


# LoRA keeps the float model from fusing its indexer with its QKV, which the NVFP4 one cannot.
_QWEN4 = {"enable_lora": True, "engram_config": {"cpu_offload": False}}
# By architecture or model type: the engine's options. Overrides are what transformers would drop.
OPTIONS = {
    "dots3_note_text": {
        "hf_overrides": {"swa_kv_lora_rank": 512, "swa_qk_nope_head_dim": 128}
        | {"swa_qk_rope_head_dim": 64, "first_k_dense_replace": 1}
        | {"attention_gate_type": "headwise", "apply_mla_qkv_lora_rescale": True}
    },
    "Gemma2Model": {"runner": "pooling"},
    "gemma3n": _with_tower(image=1, audio=0),
    "inkling_mm_model": {"tokenizer_mode": "hf"},
    "molmo2": {"hf_overrides": _as_molmos_own},
    "qwen3_asr": _with_tower(audio=1),
    "qwen3_omni_moe_thinker": _with_tower(image=0, video=0, audio=1),
    **dict.fromkeys(("qwen4_exp", "qwen4_exp_text"), _QWEN4),
    "step3p7": {
        "hf_overrides": {
            "vision_config": {"output_dim": None, "width": HIDDEN, "heads": 2, "layers": 1}
            | {"use_abs_posemb": True, "use_cls_token": False, "use_rope2d": True}
            | {"use_ln_pre": True, "use_ln_post": False, "ls_init_value": 0.1}
        }
    },
    "voxtral": {"model_impl": "transformers"},  # vLLM's own model takes only Mistral's layout
}
_HY_NAMES = {r"hc_pre\.(hc_\w+_layer)": r"\1.hc_pre", r"hc_pre\.hc_head": "hc_head"}
_HY_NAMES |= {r"(mlp|experts)\.linear_gate": r"\1.gate_proj"}
# By model type: the release's names for tensors, where transformers saves them under others.
_NAMES = {
    "deepseek_v4": {r"^model\.embed_tokens": "embed", r"^model\.hc_head\.hc_": "hc_head_"}
    | {r"^model\.": "", r"attn\.norm": "attn.kv_norm"},
    "olmo_hybrid": {"attention_layer_norm": "input_layernorm"}
    | {"feedforward_layer_norm": "post_attention_layernorm"},
    "dory": {
        r"(\d+)\.self_attn": lambda match: f"{2 * int(match[1])}.mixer",
        r"(\d+)\.lambda_1": lambda match: f"{2 * int(match[1])}.attn_alpha",
        r"(\d+)\.mlp\.": lambda match: f"{2 * int(match[1]) + 1}.mixer.",
        r"(\d+)\.lambda_2": lambda match: f"{2 * int(match[1]) + 1}.mlp_alpha",
    },
    **dict.fromkeys(("hy_v4", "hy_v4_vl"), _HY_NAMES),
    "qianfan_ocr": {r"(?<=language_model\.model\.)encoder\.": ""},
    "qwen2_5_omni_thinker": {r"^(?!thinker)": "thinker."},
    "qwen3_omni_moe_thinker": {r"^(?!thinker)": "thinker."},
    "kimi_linear": {r"block_sparse_moe(?=\.\w+_proj)": "mlp"},
}
_PROCESSORS = {
    "feature_extractor": FEATURE_EXTRACTOR_MAPPING,
    "image_processor": IMAGE_PROCESSOR_MAPPING,
    "video_processor": VIDEO_PROCESSOR_MAPPING,
}
_MARKED = "image image_start image_end image_wrapper boi eoi eof audio boa eoa pad"
_MARKED += " video audio_bos audio_eos vision_bos vision_eos"
_MARKERS = {f"{name}_token": f"<{name}>" for name in _MARKED.split()}


def as_released(source, folder):
    """A copy of a tiny model, with those settings, and a default processor for its towers."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    config = json.loads((path := folder / "config.json").read_text())
    kind = transformers.CONFIG_MAPPING[config["model_type"].removesuffix("_thinker")]
    parts = {name: known[kind] for name, known in _PROCESSORS.items() if kind in known}
    if parts:
        defaults = {name: _default(part) for name, part in parts.items()}
        (folder / "processor_config.json").write_text(json.dumps(defaults))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=_MARKERS)
    tokenizer.add_tokens(["\n" * count for count in (2, 3, 4)])  # Gemma 3n looks these up
    tokenizer.save_pretrained(folder)
    settings = _SETTINGS.get(config["model_type"], {})
    for key, value in (settings(config) if callable(settings) else settings).items():
        config[key] = config.get(key, {}) | value if isinstance(value, dict) else value
    path.write_text(json.dumps(config))
    if config["model_type"] == "dots3_note_text":
        (folder / "added_tokens.json").write_text(json.dumps({"<|imgpad|>": 250}))
    if config["model_type"] == "cosmos3_edge":  # a part of a Diffusers pipeline
        (folder / "transformer").mkdir()
        (folder / "transformer" / "model.safetensors").symlink_to("../model.safetensors")
    return with_released_names(folder)


def _default(processor):
    if isinstance(processor, dict):  # one for each backend
        processor = next(filter(None, processor.values()))
    no_font = {"draw_on_frames": False} if hasattr(processor, "draw_on_frames") else {}
    return json.loads(processor(**no_font).to_json_string())


def with_released_names(folder):
    with edited(folder, folder) as (tensors, config):
        for saved, its_own in _NAMES.get(config["model_type"], {}).items():
            for name in list(tensors):
                tensors[re.sub(saved, its_own, name)] = tensors.pop(name)
    return folder
