"""What a model's release has and transformers does not save, where vLLM needs it."""

import json
import shutil

import transformers
from transformers.models.auto.feature_extraction_auto import FEATURE_EXTRACTOR_MAPPING
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING

from tests.integration.architectures import HIDDEN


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


# By model type: the settings, or a function that works them out from the saved ones.
_SETTINGS = {
    "ernie4_5_vl_moe": _ernie_vl,
    "mimo_v2_flash": _mimo,
    "phimoe": {"architectures": ["PhiMoEForCausalLM"]},
    "kimi_linear": {"mla_use_nope": True},
    "muse_spark": {"text_config": {"num_shared_experts": 0}},
    "moss_transcribe_diarize": {"audio_config": {"scale_embedding": False}},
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
    return folder
