"""The policy's guesses from names, against the modules that transformers really builds."""

import pytest
import torch
from torch import nn

from nvfp4_linear.checkpoint.headers import Spec
from nvfp4_linear.checkpoint.policy import Role, find_roles, role_of, spared_linears

transformers = pytest.importorskip("transformers")

DENSE = "bert bloom falcon gemma2 gpt_bigcode gpt_neox gptj llama mpt opt phi phi3 qwen3 starcoder2"
OTHERS = "deepseek_v3 gemma3n_text gpt2 gpt_oss granitemoe jamba mixtral qwen2_moe qwen3_next"
MULTIMODAL = "gemma3 idefics3 llama4 llava mistral3 qwen2_5_vl"


def build(model_type):
    """The model on the meta device, and each parameter's name, module and role."""
    is_multimodal = model_type in MULTIMODAL.split()
    auto = "AutoModelForImageTextToText" if is_multimodal else "AutoModelForCausalLM"
    with torch.device("meta"):
        model = getattr(transformers, auto).from_config(
            transformers.AutoConfig.for_model(model_type)
        )
    return model, [
        (name, model.get_submodule(name.rpartition(".")[0]), role_of(name, p.ndim, model_type))
        for name, p in model.named_parameters(remove_duplicate=False)
    ]


@pytest.mark.parametrize("model_type", f"{DENSE} {OTHERS} {MULTIMODAL}".split())
def test_no_role_is_wrong(model_type):
    model, parameters = build(model_type)
    for name, module, role in parameters:
        if role == Role.LINEAR:
            assert isinstance(module, nn.Linear), name
            assert module is not model.get_output_embeddings()
        if isinstance(module, nn.Linear) and name.endswith(".weight"):
            assert role not in (None, Role.EMBEDDING), name  # so `ignore` lists it if it is left
        if name.endswith(".weight"):
            assert (role == Role.CONV1D) == (type(module).__name__ == "Conv1D"), name
        if type(module).__name__.endswith("Experts") and not name.endswith("bias"):
            assert role == Role.FUSED_EXPERTS, name


@pytest.mark.parametrize("model_type", DENSE.split())
def test_every_linear_in_the_blocks_of_a_dense_model_is_found(model_type):
    _, parameters = build(model_type)
    in_first_block = [
        role
        for name, module, role in parameters
        if isinstance(module, nn.Linear) and ".0." in name and name.endswith(".weight")
    ]
    assert set(in_first_block) == {Role.LINEAR}


@pytest.mark.parametrize("model_type", MULTIMODAL.split())
def test_only_the_language_model_of_a_multimodal_one_is_quantized(model_type):
    model, parameters = build(model_type)
    quantized = {module for _, module, role in parameters if role == Role.LINEAR}
    assert quantized
    assert quantized <= set(model.get_decoder().modules())


SPARED = [
    "model.layers.0.linear_attn.in_proj_ba",
    "model.layers.0.mamba.dt_proj",
    "model.layers.0.per_layer_input_gate",
    "model.layers.0.altup.correction_coefs",
    "model.per_layer_model_projection",
    "model.layers.61.eh_proj",
    "mtp.fc",
    "layers.0.attn.wo_a",
    "model.layers.0.self_attn.compressor.kv_proj",
    "model.layers.5.shared_transformer.self_attn.q_proj",
    "encoder.layers.0.ff1.up_proj",
    "visual.blocks.0.attn.qkv",
    "mm_whisper_embeddings.whisper_encoder.transformer.layers.0.attention.wq",  # Voxtral
    "sound_encoder.encoder.layers.0.self_attn.q_proj",  # Nemotron-H Omni
    "model.sam_model.blocks.0.mlp.lin1",  # DeepSeek-OCR
    "code2wav.pre_transformer.layers.0.mlp.up_proj",  # Qwen3 Omni
]


@pytest.mark.parametrize("layer", SPARED)
def test_a_file_and_a_model_spare_a_layer_for_the_same_reason(layer):
    reasons = spared_linears([layer, "mtp.layers.0.mlp.up_proj"], [])
    assert reasons == {layer: role_of(f"{layer}.weight", 2, "llama")}
    assert reasons[layer] != Role.UNKNOWN


def test_the_inputs_of_delta_attention_stay_with_its_decay():
    layers = [f"layers.{at}.self_attn.{x}_proj" for at in (0, 1) for x in "qkvo"]
    assert [*spared_linears([*layers, "layers.0.self_attn.f_a_proj"], [])][:-1] == layers[:3]


@pytest.mark.parametrize(
    "model_type", f"gemma3n_text jamba kimi_linear qwen3_next {MULTIMODAL}".split()
)
def test_a_file_and_a_model_have_the_same_linears_quantized(model_type):
    model, parameters = build(model_type)
    linears = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    specs = {name: Spec.of(model.get_parameter(name)) for name, _, _ in parameters}
    roles = find_roles({"model_type": model_type}, specs)
    in_file = {layer for layer, role in roles.items() if role == Role.LINEAR}
    assert set(linears) - spared_linears(linears, []).keys() == in_file
