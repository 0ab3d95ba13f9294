"""What cannot be served correctly stops the engine as it starts, with a message that names it."""

import shutil
from functools import partial
from unittest import mock

import pytest
import torch

from nvfp4_linear import NVFP4Error
from tests.integration import engine
from tests.integration.checkpoints import edited, read, write_quantized, write_with_unequal_scales
from tests.integration.engine import FLAG

ATTENTION = "model.layers.1.self_attn"
MLP = "model.layers.1.mlp"
EXPERT = f"{MLP}.experts.3"
NUMBERED = "model.layers.1.block_sparse_moe.experts.2"


def with_byte(value):
    def damage(tensor):
        tensor.view(torch.uint8)[3, 1] = value
        return tensor

    return damage


def with_nan(tensor):
    tensor.view(-1)[5] = torch.nan
    return tensor


def with_filled_padding(codes):
    codes[0, -1] = 0x11
    return codes


def doubled(tensor):
    return torch.cat([tensor, tensor])


@pytest.mark.parametrize(
    ("model", "name", "damage", "finding"),
    [
        ("qwen3", f"{ATTENTION}.k_proj.weight", torch.Tensor.bfloat16, "is bfloat16 [32, 64]"),
        ("qwen3", f"{ATTENTION}.v_proj.weight", doubled, "is uint8 [64, 64]"),
        ("qwen3", f"{MLP}.down_proj.weight", lambda t: t[:, :80], "is uint8 [128, 80]"),
        ("qwen3", f"{MLP}.down_proj.weight", with_filled_padding, "has weights past the model's"),
        ("qwen3", f"{MLP}.up_proj.weight_scale", lambda t: t.view(torch.int32), "is int32"),
        ("qwen3", f"{MLP}.up_proj.weight_scale", with_byte(0x7F), "holds the byte 0x7f at row 3"),
        ("llama", f"{ATTENTION}.v_proj.weight_scale", with_byte(0xB8), "holds the byte 0xb8"),
        ("qwen3", f"{ATTENTION}.k_proj.weight_scale_2", lambda t: t * torch.nan, "is nan"),
        ("llama", f"{MLP}.down_proj.weight_scale_2", torch.neg, "is -"),
        ("qwen3", f"{MLP}.gate_proj.weight_scale_2", torch.zeros_like, "is 0.0"),
        ("qwen3", f"{MLP}.gate_proj.weight_scale_2", torch.Tensor.half, "is float16 []"),
        ("phi3", f"{ATTENTION}.qkv_proj.weight_scale_2", lambda t: t.repeat(3), "is float32 [3]"),
        ("llama", f"{ATTENTION}.k_proj.bias", doubled, "is bfloat16 [128]"),
        ("llama", f"{MLP}.down_proj.bias", with_nan, "holds NaN"),
        ("qwen3_moe", f"{EXPERT}.up_proj.weight", doubled, "is uint8 [192, 64]"),
        ("qwen3_moe", f"{EXPERT}.up_proj.weight_scale", with_byte(0x7F), "holds the byte 0x7f"),
        ("mixtral", f"{NUMBERED}.w3.weight_scale_2", torch.neg, "is -"),
        ("gpt_oss", f"{EXPERT}.gate_proj.bias", with_nan, "holds NaN"),
    ],
)
def test_a_damaged_tensor(run, quantized, tmp_path, model, name, damage, finding):
    with edited(quantized(model), tmp_path) as (tensors, _):
        tensors[name] = damage(tensors[name])
    assert f"{name} {finding}" in run(engine.load, tmp_path).refusal


@pytest.mark.parametrize(
    ("damage", "finding"),
    [
        (with_nan, "holds nan at row 0, column 5"),
        (doubled, "is bfloat16 [64, 128]"),
        (lambda t: t.to(torch.float8_e4m3fn), "is float8_e4m3fn"),
    ],
)
def test_a_damaged_weight_to_quantize_at_load(run, original, tmp_path, damage, finding):
    name = f"{ATTENTION}.k_proj.weight"
    with edited(original("qwen3"), tmp_path) as (tensors, _):
        tensors[name] = damage(tensors[name])
    assert f"{name} {finding}" in run(engine.load, tmp_path, **FLAG).refusal


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("qwen3", f"{ATTENTION}.k_proj.weight_scale"),
        ("llama", f"{MLP}.up_proj.weight_scale_2"),
        ("phi3", f"{ATTENTION}.qkv_proj.weight_scale"),
        ("qwen3", f"{ATTENTION}.q_norm.weight"),
        ("qwen3", "lm_head.weight"),
        ("qwen3_moe", f"{EXPERT}.gate_proj.weight_scale_2"),
        ("qwen3_moe", f"{MLP}.gate.weight"),
        ("gpt_oss", f"{EXPERT}.down_proj.bias"),
        ("llama", "model.embed_tokens.weight"),
    ],
)
def test_a_missing_tensor(run, quantized, tmp_path, model, name):
    with edited(quantized(model), tmp_path) as (tensors, _):
        del tensors[name]
    refusal = run(engine.load, tmp_path).refusal
    assert f"{name} is missing" in refusal or f"lacks {name}. " in refusal


@pytest.mark.parametrize("is_quantized", [True, False])
@pytest.mark.parametrize(
    "gone", [f"{ATTENTION}.v_proj.", f"{ATTENTION}.k_proj.bias", f"{MLP}.down_proj."]
)
def test_a_linear_is_checked_even_without_safetensors_headers(
    run, original, quantized, tmp_path, gone, is_quantized
):
    with edited((quantized if is_quantized else original)("llama"), tmp_path) as (tensors, _):
        missing = sorted(name for name in tensors if name.startswith(gone))
    (tmp_path / "model.safetensors").unlink()
    kept = {name: tensor for name, tensor in tensors.items() if name not in missing}
    torch.save(kept, tmp_path / "pytorch_model.bin")
    outcome = run(engine.load, tmp_path, **FLAG)
    assert f"The checkpoint lacks {', '.join(missing)}. " in outcome.refusal
    assert "leaves it to vLLM to find what this checkpoint lacks" in outcome.log


@pytest.mark.parametrize(
    ("model", "is_quantized", "kept_bytes"),
    [("qwen3", True, -1), ("qwen3", False, 0), ("llama", True, 100)],
)
def test_a_truncated_file(run, original, quantized, tmp_path, model, is_quantized, kept_bytes):
    shutil.copytree((quantized if is_quantized else original)(model), tmp_path, dirs_exist_ok=True)
    file = tmp_path / "model.safetensors"
    file.write_bytes(file.read_bytes()[:kept_bytes])
    assert f"{file} is truncated" in run(engine.load, tmp_path, **FLAG).refusal


def test_a_sound_layer_of_another_size(run, quantized, tmp_path):
    layer = f"{ATTENTION}.v_proj"
    with edited(quantized("qwen3"), tmp_path) as (tensors, _):
        for name in f"{layer}.weight", f"{layer}.weight_scale":
            tensors[name] = doubled(tensors[name].view(torch.uint8)).view(tensors[name].dtype)
    refusal = run(engine.load, tmp_path).refusal
    assert f"{layer}.weight is uint8 [64, 64]; expected uint8 [32, 64]" in refusal


def test_an_unknown_tensor_in_a_fused_layer(run, quantized, tmp_path):
    with edited(quantized("qwen3"), tmp_path) as (tensors, _):
        tensors[f"{ATTENTION}.k_proj.pre_quant_scale"] = torch.ones(128)
    assert f"{ATTENTION}.k_proj.pre_quant_scale is no part of" in run(engine.load, tmp_path).refusal


@pytest.mark.parametrize("model", ["qwen3", "llama"])
def test_an_ignore_list_that_covers_part_of_a_fused_layer(
    run, original, quantized, tmp_path, model
):
    layer = f"{ATTENTION}.k_proj"
    with edited(quantized(model), tmp_path) as (tensors, config):
        config["quantization_config"]["ignore"].append(layer)
        tensors[f"{layer}.weight"] = read(original(model))[0][f"{layer}.weight"]
        del tensors[f"{layer}.weight_scale"], tensors[f"{layer}.weight_scale_2"]
    refusal = run(engine.load, tmp_path).refusal
    assert f"{ATTENTION}.q_proj is NVFP4 W4A16, {layer} is unquantized" in refusal


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"in_features": {f"{MLP}.down_proj": 170}}, f"gives {MLP}.down_proj 170 columns"),
        ({"format_version": 2}, "format_version is 2"),
        ({"activations": "int8"}, "activations"),
    ],
)
def test_a_config_that_does_not_fit(run, quantized, tmp_path, change, message):
    with edited(quantized("qwen3"), tmp_path) as (_, config):
        config["quantization_config"] |= change
    assert message in run(engine.load, tmp_path).refusal


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"activation": "a16"}, "nvfp4_tl is {'activation': 'a16'}"),
        ("a16", "nvfp4_tl is 'a16'"),
        ({"activations": "int8"}, "activations='int8' is not available; choose from auto, a16"),
        ({"backend": "fastest"}, "backend='fastest' is not available"),
    ],
)
def test_an_unknown_setting(run, quantized, settings, message):
    outcome = run(engine.load, quantized("qwen3"), additional_config={"nvfp4_tl": settings})
    assert message in outcome.refusal


def test_a_shard_that_cuts_a_block(run, quantized, tmp_path, port):
    with edited(quantized("qwen3"), tmp_path) as (_, config):
        config["intermediate_size"] = 240
        del config["quantization_config"]["in_features"]
    ranks = (partial(engine.serve_as_rank, tmp_path, rank, 2, port) for rank in (0, 1))
    for outcome in run.together(*ranks):
        assert "down_proj: 240 columns over 2 ranks leave 120 on each" in outcome.refusal
        assert "--tensor-parallel-size can be 1, 3, 5, 15." in outcome.refusal


@pytest.mark.parametrize("ignore", [None, ["layers.1.mlp.experts"]])
def test_a_missing_expert_that_is_not_quantized_in_the_checkpoint(run, original, tmp_path, ignore):
    folder = original("qwen3_moe")
    folder = write_quantized(folder, tmp_path / "nvfp4", ignore) if ignore else folder
    with edited(folder, tmp_path / "edited") as (tensors, _):
        del tensors[f"{EXPERT}.up_proj.weight"]
    refusal = run(engine.load, tmp_path / "edited", **FLAG).refusal
    assert f"The checkpoint lacks {EXPERT}.up_proj.weight. " in refusal


def load_without_the_shims_lora_kernels(folder):
    from vllm.platforms import current_platform
    from vllm.platforms.cpu import CpuPlatform

    current_platform.get_punica_wrapper = CpuPlatform.get_punica_wrapper
    return engine.load(folder, enable_lora=True)


def test_lora_on_experts_on_a_cpu(run, quantized):
    refusal = run(load_without_the_shims_lora_kernels, quantized("qwen3_moe")).refusal
    assert "no LoRA kernels for experts on the cpu" in refusal
    assert "--lora-target-modules" in refusal


def refusals_of_settings_that_need_gpus(folder):
    """Each is put on a running engine's experts, since vLLM would not start with it on a CPU."""
    from nvfp4_tl.vllm.experts.support import refuse_misplaced_adapters, refuse_unsupported

    llm = engine.start(folder)
    config = llm.llm_engine.vllm_config
    layer = engine.model_of(llm).model.layers[0].mlp.experts.routed_experts
    moon_ep = {"use_ep": True, "dp_size": 2, "all2all_backend": "moonep"}
    refusals = []
    for owner, changes in [
        (layer.moe_config.moe_parallel_config, moon_ep),
        (config.parallel_config, {"enable_elastic_ep": True}),
        (layer.expert_map_manager, {"num_fused_shared_experts": 1}),
        (layer, {"apply_router_weight_on_input": True}),
    ]:
        with mock.patch.multiple(owner, **changes), pytest.raises(NVFP4Error) as refusal:
            refuse_unsupported(layer, config)
        refusals.append(str(refusal.value))
    parallel = layer.moe_config.moe_parallel_config
    for changes in {"enable_eplb": True}, {"ep_size": 2}, moon_ep | {"all2all_backend": "nixl_ep"}:
        with mock.patch.multiple(parallel, **changes), pytest.raises(NVFP4Error) as refusal:
            refuse_misplaced_adapters(layer)
        refusals.append(str(refusal.value))
    return refusals


def test_settings_that_experts_cannot_follow(run, quantized):
    refusals = run(refusals_of_settings_that_need_gpus, quantized("qwen3_moe")).value
    causes = "moonep", "--enable-elastic-ep", "shared experts", "each expert's input"
    causes += (
        "with LoRA on experts, --enable-eplb",
        "must share 5 experts evenly",
        "nixl_ep sends no adapter ids",
    )
    for refusal, cause in zip(refusals, causes, strict=True):
        assert refusal.startswith("model.layers.0.mlp.experts")
        assert cause in refusal


def test_single_experts_in_floats_that_gpt_oss_would_drop(run, quantized, tmp_path):
    with edited(quantized("gpt_oss"), tmp_path) as (tensors, _):
        for name in [name for name in tensors if name.startswith(f"{MLP}.experts.")]:
            if ".weight_scale" in name:
                del tensors[name]
            else:
                tensors[name] = tensors[name].bfloat16()
    assert f"{MLP}.experts is stored as single experts" in run(engine.load, tmp_path).refusal


def test_a_reload_with_global_scales_that_do_not_fit(run, quantized, tmp_path):
    write_with_unequal_scales(quantized("qwen3"), tmp_path)
    refusal = run(engine.serve_after_reloading, quantized("qwen3"), tmp_path).refusal
    assert "have unequal global scales, but the engine started with equal ones" in refusal


def test_vllms_own_check_finds_a_missing_norm_without_safetensors_headers(run, quantized, tmp_path):
    with edited(quantized("qwen3"), tmp_path) as (tensors, _):
        del tensors["model.norm.weight"]
    (tmp_path / "model.safetensors").unlink()
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    outcome = run(engine.load, tmp_path)
    assert outcome.refusal.endswith("{'model.norm.weight'}")
