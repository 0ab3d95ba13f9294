"""Conv1D layers, fused experts and towers, on models that transformers builds and saves."""

import json

import pytest
import torch

from nvfp4_linear.weight import STORED_NAMES, NVFP4Weight
from tests.integration.architectures import write_tiny
from tests.weight_tools.support import contents, read_settings, read_tensors, write_model

transformers = pytest.importorskip("transformers")

MOE = "model.layers.0.mlp"
SIZES = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1}
TEXT = SIZES | {"vocab_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
TEXT |= {"head_dim": 32, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
EXPERTS = TEXT | {"num_local_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
VISION = SIZES | {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
MODELS = {
    "gpt2": {"n_embd": 64, "n_head": 2, "n_layer": 1, "vocab_size": 32},
    "gpt_neox": TEXT,
    "gpt_oss": EXPERTS,
    "granitemoe": EXPERTS,
    "llama4_text": EXPERTS,
    "mixtral": EXPERTS,
    "qwen3_moe": EXPERTS,
    "qwen3_vl_moe": {
        "text_config": EXPERTS | {"num_experts": 3},
        "vision_config": SIZES | {"depth": 1, "num_heads": 2, "deepstack_visual_indexes": []},
    },
    "llava": {"text_config": TEXT | {"model_type": "llama"}, "vision_config": VISION},
}


def save(kind, folder, **options):
    config = transformers.AutoConfig.for_model(kind, **MODELS[kind])
    auto = (
        "AutoModelForImageTextToText" if "vision_config" in MODELS[kind] else "AutoModelForCausalLM"
    )
    model = getattr(transformers, auto).from_config(config)
    for parameter in model.parameters():
        parameter.data.normal_()
    model.save_pretrained(folder, **options)
    return model


def dequantized(folder, layer):
    tensors, columns = read_tensors(folder), read_settings(folder).get("in_features", {}).get(layer)
    stored = (tensors[f"{layer}.{name}"] for name in STORED_NAMES)
    return NVFP4Weight.from_stored(*stored, columns).dequantize()


def is_near(found, expected):
    """Quantizing moves Gaussian weights by about 0.08; any other matrix is 1.4 away."""
    return found.shape == expected.shape and (found - expected).norm() < 0.1 * expected.norm()


@pytest.mark.parametrize(
    ("kind", "as_released"), [*((kind, True) for kind in MODELS), ("qwen3_moe", False)]
)
def test_a_model_verifies_and_comes_back_in_bf16(quantize, convert, run, work, kind, as_released):
    model = save(kind, work / "tiny", save_original_format=as_released)
    report = json.loads(quantize("tiny", "--json"))
    assert set(report["left_alone"]) <= {
        "embeddings",
        "output heads and routers",
        "vision and audio layers",
    }
    verdict = json.loads(run("verify", "tiny-nvfp4", "--json").stdout)
    assert (verdict["faults"], verdict["warnings"]) == ([], [])
    summary = json.loads(run("inspect", "tiny-nvfp4", "--original", "tiny", "--json").stdout)
    assert summary["weight_error"] == pytest.approx(report["weight_error"])

    back, notes = type(model).from_pretrained(
        convert("tiny-nvfp4", "bf16"), output_loading_info=True
    )
    assert not any(notes.values())
    assert back.dtype == torch.bfloat16
    for name, parameter in model.named_parameters():
        assert is_near(back.get_parameter(name).float(), parameter), name


@pytest.mark.parametrize(
    "architecture", ["GraniteMoeSWAForCausalLM", "InklingForCausalLM", "MiniMaxM3VLForCausalLM"]
)
def test_experts_are_stacked_again_under_the_names_that_transformers_loads(
    quantize, convert, run, work, architecture
):
    load = getattr(transformers, architecture).from_pretrained
    model = load(write_tiny(work / "tiny", architecture))
    quantize("tiny")
    assert run("verify", "tiny-nvfp4").status == 0
    back = load(convert("tiny-nvfp4", "bf16"))
    for name, parameter in model.named_parameters():
        assert is_near(back.get_parameter(name).float(), parameter.float()), name


def test_experts_that_llm_compressor_renamed_get_their_names_back(quantize, convert, run, work):
    save("mixtral", work / "tiny")
    quantize("tiny", "--format", "compressed-tensors", "-o", "theirs")
    expected = contents(convert("theirs", "bf16"))
    tensors = read_tensors(work / "theirs")
    for old, new in ("w1", "gate_proj"), ("w3", "up_proj"), ("w2", "down_proj"):
        tensors = {name.replace(f".{old}.", f".{new}."): value for name, value in tensors.items()}
    config = json.loads((work / "theirs/config.json").read_text())
    write_model(work / "theirs", {name: t.clone() for name, t in tensors.items()}, config)
    assert contents(convert((work / "theirs").rename("renamed"), "bf16")) == expected
    verdict = json.loads(run("verify", "renamed", "--json").stdout)
    assert (verdict["faults"], verdict["warnings"]) == ([], [])
    summary = json.loads(run("inspect", "renamed", "--original", "tiny", "--json").stdout)
    assert 0 < summary["weight_error"] < 0.1


def test_the_oldest_names_of_norms_verify(quantize, faults, work):
    config = transformers.BertConfig(**TEXT, architectures=["BertModel"])
    state = transformers.BertModel(config).state_dict()
    tensors = {name.replace("Norm.weight", "Norm.gamma"): value for name, value in state.items()}
    quantize(write_model(work / "tiny", tensors, config.to_dict()))
    assert faults("tiny-nvfp4") == {}


def test_a_conv1d_is_stored_as_out_by_in(quantize, refusal, work):
    model = save("gpt2", work / "tiny")
    assert "it is a Conv1D" in refusal("tiny", "--format", "compressed-tensors")
    quantize("tiny")
    for layer in ("transformer.h.0.attn.c_proj", "transformer.h.0.mlp.c_fc"):
        assert is_near(dequantized(work / "tiny-nvfp4", layer), model.get_submodule(layer).weight.T)


@pytest.mark.parametrize(("kind", "ignored"), [("llava", "o_proj"), ("gpt_neox", "dense")])
def test_transformers_loads_our_export_of_a_model_that_it_renames(quantize, work, kind, ignored):
    pytest.importorskip("compressed_tensors")
    model = save(kind, work / "tiny")
    quantize("tiny", "--format", "compressed-tensors", "--ignore", ignored)
    _, notes = type(model).from_pretrained(work / "tiny-nvfp4", output_loading_info=True)
    assert not any(notes.values())


@pytest.mark.parametrize(
    ("kind", "names", "gate_of", "up_of"),
    [
        ("qwen3_moe", "gate_up_proj down_proj", lambda t: t[:32], lambda t: t[32:]),
        ("custom", "w13 w2", lambda t: t[:32], lambda t: t[32:]),
        ("inkling_text", "w13_weight w2_weight", lambda t: t[::2], lambda t: t[1::2]),
        ("llama4", "gate_up_proj down_proj", lambda t: t[:, :32].T, lambda t: t[:, 32:].T),
        ("gpt_oss", "gate_up_proj down_proj", lambda t: t[:, ::2].T, lambda t: t[:, 1::2].T),
    ],
)
def test_each_expert_is_split_out(quantize, work, kind, names, gate_of, up_of):
    """Gate and up together are square, so only the shape of down shows a transposition."""
    is_transposed = kind in ("llama4", "gpt_oss")
    first, second, bias = torch.randn(3, 64, 64), torch.randn(3, 64, 32), torch.randn(3, 64)
    first[1] *= 8
    names = [f"{MOE}.experts.{name}" for name in names.split()]
    stored = first, second.mT.contiguous() if is_transposed else second, bias
    tensors = dict(zip([*names, f"{names[0].removesuffix('_weight')}_bias"], stored, strict=True))
    quantize(write_model(work / "tiny", tensors, {"model_type": kind}))

    output, scales = work / "tiny-nvfp4", set()
    written = read_tensors(output)
    leaves = ("w1", "w3", "w2") if kind == "custom" else ("gate_proj", "up_proj", "down_proj")
    for expert in range(3):
        gate, up, down = (f"{MOE}.experts.{expert}.{leaf}" for leaf in leaves)
        assert is_near(dequantized(output, gate), gate_of(first[expert]))
        assert is_near(dequantized(output, up), up_of(first[expert]))
        assert is_near(dequantized(output, down), second[expert])
        column = bias[expert, None] if is_transposed else bias[expert]
        assert torch.equal(written[f"{up}.bias"], up_of(column).flatten())
        scales |= {written[f"{layer}.weight_scale_2"].item() for layer in (gate, up)}
    assert (len(scales), len(written)) == (3, 3 * 11)


def experts_and_a_linear(first, second):
    tensors = {f"{MOE}.experts.{name}": torch.randn(shape) for name, shape in (first, second)}
    return tensors | {"model.layers.0.o_proj.weight": torch.ones(64, 64)}


def test_experts_without_a_gate(quantize, work):
    tensors = experts_and_a_linear(("up_proj", (2, 32, 64)), ("down_proj", (2, 64, 32)))
    quantize(write_model(work / "tiny", tensors, {"hidden_size": 64}))
    found = dequantized(work / "tiny-nvfp4", f"{MOE}.experts.1.up_proj")
    assert is_near(found, tensors[f"{MOE}.experts.up_proj"][1])


@pytest.mark.parametrize(
    ("first", "second", "options"),
    [
        (("gate_up_proj", (2, 64, 64)), ("down_proj", (2, 32, 64)), []),  # may be interleaved
        (("up_proj", (2, 64, 64)), ("down_proj", (2, 64, 64)), []),  # may be transposed
        (("gate_up_proj", (2, 64, 64)), ("down_proj", (2, 64, 32)), ["--ignore", "gate_up_proj"]),
        (("gate_up_proj", (2, 64, 64)), ("down_proj", (2, 64, 32)), ["--ignore", "experts.1"]),
    ],
)
def test_experts_in_doubt_or_ignored_keep_their_names(quantize, work, first, second, options):
    tensors = experts_and_a_linear(first, second)
    quantize(write_model(work / "tiny", tensors, {"hidden_size": 64}), *options)
    names, written = (
        [name for name in tensors if "experts" in name],
        read_tensors(work / "tiny-nvfp4"),
    )
    assert read_settings(work / "tiny-nvfp4")["ignore"] == sorted(names)
    assert all(torch.equal(written[name], tensors[name]) for name in names)


def test_steps_float_stacks_are_split_and_come_back(quantize, convert, work):
    shapes = {"gate_proj": (3, 32, 64), "up_proj": (3, 32, 64), "down_proj": (3, 64, 32)}
    tensors = {f"model.layers.0.moe.{n}.weight": torch.randn(shape) for n, shape in shapes.items()}
    quantize(write_model(work / "tiny", tensors, {"model_type": "step3p5", "hidden_size": 64}))
    found = dequantized(work / "tiny-nvfp4", "model.layers.0.moe.experts.2.up_proj")
    assert is_near(found, tensors["model.layers.0.moe.up_proj.weight"][2])
    back = read_tensors(convert("tiny-nvfp4", "bf16"))
    assert back.keys() == tensors.keys()
    assert all(is_near(back[name].float(), tensor) for name, tensor in tensors.items())
