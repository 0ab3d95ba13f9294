"""from_pretrained, save_pretrained and PEFT, on our checkpoints."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText

import nvfp4_linear
import nvfp4_tl.transformers  # noqa: F401
from nvfp4_linear import NVFP4Error, NVFP4Experts, NVFP4Linear
from tests.integration import engine
from tests.integration.checkpoints import (
    MIXTURES,
    PROMPT,
    TOLERANCE,
    dequantized_model,
    edited,
    expected_logprobs,
    randomize,
    read,
    write_quantized,
    write_with_tower,
)
from tests.nvfp4_linear.checkpoint.samples import OTHER_TOOLS
from weight_tools.rewrite.from_nvfp4 import convert_checkpoint

TOKENS = torch.tensor([PROMPT])
LAYER = "model.layers.1.mlp.down_proj"


def load(folder, auto=AutoModelForCausalLM, **options):
    options = {"dtype": torch.float32, "output_loading_info": True} | options
    model, report = auto.from_pretrained(folder, **options)
    assert not report["missing_keys"]
    assert not [key for key in report["unexpected_keys"] if "experts" in key]
    return model


@torch.no_grad()
def logprobs(model):
    return model(TOKENS).logits[0].log_softmax(dim=-1)


def count_quantized(model):
    return sum(isinstance(module, NVFP4Linear) for module in model.modules())


def assert_same_checkpoint(saved, source):
    (tensors, config), (expected, expected_config) = read(saved), read(source)
    assert config["quantization_config"] == expected_config["quantization_config"]
    torch.testing.assert_close(tensors, expected, atol=0, rtol=0)


def test_tensors_may_have_the_other_formats_names(quantized, tmp_path):
    convert_checkpoint(str(quantized("mixtral")), tmp_path / "out", "compressed-tensors")
    with edited(tmp_path / "out", tmp_path / "out") as (_, config):
        config["quantization_config"] = {"quant_method": "modelopt_fp4", "quant_algo": "NVFP4"}
    expected = logprobs(dequantized_model(quantized("mixtral")))
    torch.testing.assert_close(logprobs(load(tmp_path / "out")), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("form", ["modelopt", "compressed-tensors"])
def test_another_tools_scales_may_be_in_16_bits(quantized, tmp_path, form, dtype):
    convert_checkpoint(str(quantized("mixtral")), tmp_path / "out", form)
    for kind, widened in ("narrow", dtype), ("wide", torch.float32):
        with edited(tmp_path / "out", tmp_path / kind) as (tensors, config):
            for name in [name for name in tensors if name.endswith(("_scale_2", "_global_scale"))]:
                tensors[name] = tensors[name].to(dtype).to(widened)
                tensors[name.replace("weight_", "input_").removesuffix("_2")] = tensors[name] * 1
            config["quantization_config"] = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
        convert_checkpoint(str(tmp_path / kind), tmp_path / f"{kind}-ours", "nvfp4_tl")
    assert_same_checkpoint(tmp_path / "narrow-ours", tmp_path / "wide-ours")
    assert torch.equal(logprobs(load(tmp_path / "narrow")), logprobs(load(tmp_path / "wide")))


def test_experts_under_a_name_that_the_model_lacks_are_refused(quantized, tmp_path):
    with edited(quantized("qwen3_moe"), tmp_path) as (tensors, _):
        for name in list(tensors):
            tensors[name.replace("mlp.experts", "mlp.moe.experts")] = tensors.pop(name)
    with pytest.raises(NVFP4Error, match=r"lacks model\.layers\.0\.mlp\.experts\.gate_up_proj"):
        load(tmp_path)


@pytest.mark.parametrize("model_type", ["qwen3", "llama", "phi3"])
def test_a_model_matches_its_dequantized_weights_and_saves_as_it_was(
    quantized, model_type, tmp_path
):
    folder = quantized(model_type)
    tokens = load(folder).generate(TOKENS, min_new_tokens=3, max_new_tokens=3, do_sample=False)[0]
    expected = expected_logprobs(folder, tokens.tolist())
    torch.testing.assert_close(logprobs(load(folder)), expected[:-3], atol=1e-4, rtol=0)
    assert tokens[-3:].tolist() == expected[-4:-1].argmax(dim=-1).tolist()
    load(folder, dtype="auto").save_pretrained(tmp_path)
    assert_same_checkpoint(tmp_path, folder)


def test_an_ignored_layer_and_a_model_without_its_head(original, tmp_path):
    folder = write_quantized(original("qwen3"), tmp_path / "nvfp4", ignore=[LAYER])
    whole, base = load(folder), load(folder, AutoModel)
    assert count_quantized(whole) == count_quantized(base) == 13
    assert type(whole.get_submodule(LAYER)) is torch.nn.Linear
    assert torch.equal(base(TOKENS).last_hidden_state, whole.model(TOKENS).last_hidden_state)


def write_gpt2(folder):
    config = AutoConfig.for_model("gpt2", vocab_size=128, n_embd=64, n_layer=2, n_head=2)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("write", "auto", "layers"),
    [(write_gpt2, AutoModelForCausalLM, 8), (write_with_tower, AutoModelForImageTextToText, 14)],
)
def test_conv1d_and_layers_that_transformers_renames(write, auto, layers, tmp_path):
    folder = write_quantized(write(tmp_path / "original"), tmp_path / "nvfp4")
    convert_checkpoint(str(folder), tmp_path / "bf16", "bf16")
    model, rounded = load(folder, auto), load(tmp_path / "bf16", auto)
    assert count_quantized(model) == layers
    torch.testing.assert_close(logprobs(model), logprobs(rounded), atol=5e-3, rtol=0)
    load(folder, auto, dtype="auto").save_pretrained(tmp_path / "saved")
    assert_same_checkpoint(tmp_path / "saved", folder)


def test_load_takes_names_without_the_prefix_and_what_transformers_passes_over(tmp_path):
    folder = write_quantized(write_gpt2(tmp_path / "original"), tmp_path / "nvfp4")
    with edited(folder, tmp_path / "bare") as (tensors, _):
        for name in list(tensors):
            tensors[name.removeprefix("transformer.")] = tensors.pop(name)
        tensors["h.0.attn.bias"] = torch.ones(1, 1, 8, 8)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path / "original"))
    found = nvfp4_linear.load(model, tmp_path / "bare").state_dict()
    torch.testing.assert_close(found, load(folder, dtype="auto").state_dict(), atol=0, rtol=0)


def test_a_model_that_load_filled_asks_for_no_cache_whose_scales_it_dropped(tmp_path):
    convert_checkpoint(str(OTHER_TOOLS / "modelopt_w4a4_kv"), ours := tmp_path / "ours", "nvfp4_tl")
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(ours))
    assert "kv_cache_scheme" in model.config.quantization_config
    assert "kv_cache_scheme" not in nvfp4_linear.load(model, ours).config.quantization_config


def test_saving_keeps_input_and_kv_cache_scales(tmp_path):
    convert_checkpoint(str(OTHER_TOOLS / "modelopt_w4a4_kv"), tmp_path / "ours", "nvfp4_tl")
    assert any(name.endswith(".k_scale") for name in read(tmp_path / "ours")[0])
    load(tmp_path / "ours", dtype="auto").save_pretrained(tmp_path / "saved")
    assert_same_checkpoint(tmp_path / "saved", tmp_path / "ours")


def settings_of(model):
    return {m.activations for m in model.modules() if isinstance(m, NVFP4Linear)}


@pytest.mark.parametrize("sample, setting", [("w4a16", "a16"), ("w4a4_kv", "auto")])
def test_a_weight_only_checkpoint_stays_so_unless_told_otherwise(sample, setting, tmp_path):
    folder = OTHER_TOOLS / f"modelopt_{sample}"
    model = load(folder)
    model.save_pretrained(tmp_path)
    assert settings_of(model) == settings_of(load(tmp_path)) == {setting}

    config = AutoConfig.from_pretrained(folder)
    config.quantization_config["activations"] = "fp4"
    assert settings_of(load(folder, config=config)) == {"fp4"}


@pytest.mark.parametrize("kind", ["weight", "weight_scale", "weight_scale_2", "bias"])
def test_a_missing_tensor_is_refused_by_name(quantized, kind, tmp_path):
    with edited(quantized("llama"), tmp_path) as (tensors, _):
        del tensors[f"{LAYER}.{kind}"]
    with pytest.raises(NVFP4Error, match=rf"{LAYER}\.{kind} is missing"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("kind", "damage"),
    [
        ("weight", lambda codes: codes.float()),
        ("weight", lambda codes: codes[1:]),
        (
            "weight_scale",
            lambda words: torch.full_like(words.view(torch.uint8), 127).view(words.dtype),
        ),
        ("weight_scale_2", lambda scale: -scale),
        ("bias", lambda bias: bias[1:]),
    ],
)
def test_a_damaged_tensor_is_refused_by_name(quantized, kind, damage, tmp_path):
    with edited(quantized("llama"), tmp_path) as (tensors, _):
        tensors[f"{LAYER}.{kind}"] = damage(tensors[f"{LAYER}.{kind}"])
    with pytest.raises(NVFP4Error, match=rf"{LAYER}\.{kind} "):
        load(tmp_path)


def test_a_newer_format_is_refused(quantized, tmp_path):
    with edited(quantized("qwen3"), tmp_path) as (_, config):
        config["quantization_config"]["format_version"] = 2
    with pytest.raises(NVFP4Error, match="Upgrade nvfp4-tl"):
        load(tmp_path)


@pytest.mark.parametrize("family", MIXTURES)
def test_a_mixture_matches_its_dequantized_weights_and_saves_as_it_was(quantized, family, tmp_path):
    model, expected = load(quantized(family)), dequantized_model(quantized(family))
    assert any(isinstance(module, NVFP4Experts) for module in model.modules())
    torch.testing.assert_close(logprobs(model), logprobs(expected), atol=1e-4, rtol=0)
    greedy = {"min_new_tokens": 3, "max_new_tokens": 3, "do_sample": False}
    assert torch.equal(model.generate(TOKENS, **greedy), expected.generate(TOKENS, **greedy))
    load(quantized(family), dtype="auto").save_pretrained(tmp_path)
    assert_same_checkpoint(tmp_path, quantized(family))


def test_a_mixture_is_never_held_in_floats(quantized):
    class LargestFloats(TorchDispatchMode):
        numel = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if torch.is_tensor(result) and result.is_floating_point() and not result.is_meta:
                self.numel = max(self.numel, result.numel() * (result.ndim == 3))
            return result

    folder = quantized("qwen3_moe")
    with LargestFloats() as largest:
        model = load(folder, dtype="auto")
    assert largest.numel == 0
    held = model.model.layers[0].mlp.experts
    assert {buffer.dtype for buffer in held.buffers() if buffer.ndim == 3} == {torch.uint8}


def test_experts_left_alone_beside_quantized_ones_in_a_model_without_its_head(original, tmp_path):
    folder = write_quantized(original("mixtral"), tmp_path / "nvfp4", ["layers.0.*.experts"])
    whole, base = load(folder), load(folder, AutoModel)
    assert [isinstance(layer.mlp.experts, NVFP4Experts) for layer in base.layers] == [False, True]
    assert torch.equal(base(TOKENS).last_hidden_state, whole.model(TOKENS).last_hidden_state)
    expected = logprobs(dequantized_model(folder))
    torch.testing.assert_close(logprobs(whole), expected, atol=1e-4, rtol=0)
    load(folder, dtype="auto").save_pretrained(tmp_path / "saved")
    assert_same_checkpoint(tmp_path / "saved", folder)


@pytest.mark.parametrize(
    ("kind", "damage"),
    [("weight_scale", None), ("weight", torch.Tensor.float), ("weight_scale_2", torch.neg)],
)
def test_a_missing_or_damaged_expert_is_refused_by_name(quantized, kind, damage, tmp_path):
    name = f"model.layers.1.block_sparse_moe.experts.3.w3.{kind}"
    with edited(quantized("mixtral"), tmp_path) as (tensors, _):
        tensor = tensors.pop(name)
        tensors |= {name: damage(tensor)} if damage else {}
    with pytest.raises(NVFP4Error, match=f"{name} is "):
        load(tmp_path)


def test_experts_with_an_unknown_activation_are_refused(quantized):
    with pytest.raises(NVFP4Error, match=r"0\.mlp\.experts is quantized, but Qwen3MoeExperts"):
        load(quantized("qwen3_moe"), hidden_act="mish")


def test_offloading_is_refused(quantized, tmp_path):
    pytest.importorskip("accelerate")
    placement = {"model": "disk", "lm_head": "cpu"}
    with pytest.raises(NVFP4Error, match="cannot be offloaded"):
        load(quantized("qwen3"), device_map=placement, offload_folder=tmp_path)


@pytest.mark.parametrize("model_type", ["qwen3", "llama", "qwen3_moe"])
def test_a_lora_adapter_trains_and_vllm_serves_it(run, quantized, model_type, tmp_path):
    peft = pytest.importorskip("peft")
    folder = quantized(model_type)
    targets = ["q_proj", "k_proj", "v_proj", "o_proj"] if model_type in MIXTURES else None
    model = peft.get_peft_model(
        load(folder), peft.LoraConfig(target_modules=targets or "all-linear")
    )
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=3e-3)
    losses = []
    for _ in range(20):
        loss = model(TOKENS, labels=TOKENS).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 2
    model.save_pretrained(tmp_path)

    outcome = run(engine.serve_with_adapters, folder, [tmp_path], lora_target_modules=targets)
    [(tokens, served)] = outcome.value
    again = peft.PeftModel.from_pretrained(load(folder), tmp_path)
    expected = again(torch.tensor([tokens])).logits[0].log_softmax(dim=-1)
    torch.testing.assert_close(served, expected, atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize("model_type", ["qwen3", "llama"])  # the second ties them
def test_an_included_head_and_embeddings(original, model_type, tmp_path):
    include = ["lm_head", "embed_tokens"]
    folder = write_quantized(original(model_type), tmp_path / "out", include=include)
    model, expected = load(folder), expected_logprobs(folder, PROMPT)
    torch.testing.assert_close(logprobs(model), expected, atol=1e-4, rtol=0)
    model.save_pretrained(tmp_path / "saved")
    torch.testing.assert_close(logprobs(load(tmp_path / "saved")), expected, atol=1e-4, rtol=0)
    assert torch.equal(
        nvfp4_linear.load(load(original(model_type)), folder).model.embed_tokens.weight,
        model.model.embed_tokens.weight,
    )
    with torch.device("meta"):  # it takes the saved type
        skeleton = AutoModelForCausalLM.from_config(model.config, dtype=torch.float32)
    assert torch.equal(
        logprobs(nvfp4_linear.load(skeleton, folder)), logprobs(load(folder, dtype="auto"))
    )


def test_load_takes_experts_that_were_left_in_floats(original, tmp_path):
    folder = write_quantized(original("mixtral"), tmp_path / "out", ignore=["layers.1"])
    model = nvfp4_linear.load(randomize(load(original("mixtral"))).float(), folder)
    expected = logprobs(dequantized_model(folder))
    torch.testing.assert_close(logprobs(model), expected, atol=1e-4, rtol=0)
    with edited(folder, folder) as (tensors, _):
        del tensors["model.layers.1.block_sparse_moe.experts.1.w3.weight"]
    with pytest.raises(NVFP4Error, match=r"parts of model\.layers\.1\.mlp\.experts\.gate_up_proj"):
        nvfp4_linear.load(load(original("mixtral")), folder)
