"""`weight_tools convert`, on checkpoints that the other tools wrote."""

import json

import pytest
import torch

from nvfp4_linear.checkpoint.formats import FORMATS, describe
from nvfp4_linear.checkpoint.scheme import MXFP8
from tests.nvfp4_linear.checkpoint.layouts import encode
from tests.nvfp4_linear.checkpoint.samples import (
    MIXED,
    ONLY_NVFP4,
    OTHER_TOOLS,
    SAMPLES,
    dequantized_by_its_tool,
)
from tests.nvfp4_linear.support import DATA, same_bits
from tests.weight_tools.support import (
    contents,
    edit,
    llama_tensors,
    read_settings,
    read_tensors,
    write_model,
)

THEIRS = ["modelopt", "compressed-tensors"]
ATTENTION = "model.layers.0.self_attn"
BF16_ROUNDING = 2 * torch.finfo(torch.bfloat16).eps  # their dequantizers round twice, and we once


def convert_refusal(refusal, source, target):
    return refusal(source, "-o", "out", "--format", target, command="convert")


@pytest.mark.parametrize(
    ("name", "target"),
    [*((s, t) for s in ONLY_NVFP4 for t in FORMATS), *((s, t) for s in MIXED for t in THEIRS)],
)
def test_a_round_trip_keeps_every_bit_but_a_reciprocals_last(convert, faults, name, target):
    source = OTHER_TOOLS / name
    there = convert(source, target)
    back = convert(there, read_settings(source)["quant_method"])
    assert faults(there) == faults(back) == {}
    before, after = read_tensors(source), read_tensors(back)
    assert before.keys() == after.keys()
    for key, tensor in before.items():
        if tensor.itemsize == 1 or "scale" not in key:
            assert same_bits(after[key], tensor), key
        else:
            rtol = 0 if target == "nvfp4_tl" and name.startswith("modelopt") else 2**-23
            torch.testing.assert_close(after[key], tensor.float(), rtol=rtol, atol=0)


def test_our_first_checkpoint_survives_every_format(convert):
    there = convert(convert(DATA / "format_v1", "modelopt"), "nvfp4_tl")
    before, after = read_tensors(DATA / "format_v1"), read_tensors(there)
    assert before.keys() == after.keys()
    assert all(same_bits(after[key], before[key]) for key in before)
    assert read_settings(there) == read_settings(DATA / "format_v1") | {"activations": "a16"}


@pytest.mark.parametrize("name", SAMPLES)
def test_bf16_weights_equal_the_tools_own(convert, name):
    output = convert(OTHER_TOOLS / name, "bf16")
    written = read_tensors(output)
    for key, expected in dequantized_by_its_tool(name).items():
        found = written[key][-4:].float()
        torch.testing.assert_close(found, expected.float(), rtol=BF16_ROUNDING, atol=0)
    original = read_tensors(OTHER_TOOLS / "original")
    assert {k: (v.dtype, v.shape) for k, v in written.items()} == {
        k: (v.dtype, v.shape) for k, v in original.items()
    }
    assert sorted(contents(output)) == ["config.json", "model.safetensors"]
    assert "quantization_config" not in (output / "config.json").read_text()


def test_input_and_kv_scales_take_our_names_and_our_sense(convert):
    theirs = read_tensors(OTHER_TOOLS / "ct_w4a4_kv")
    ours = read_tensors(output := convert(OTHER_TOOLS / "ct_w4a4_kv", "nvfp4_tl"))
    divisor = theirs[f"{ATTENTION}.q_proj.input_global_scale"][0]
    assert same_bits(ours[f"{ATTENTION}.q_proj.input_scale"], 1 / divisor)
    assert same_bits(ours[f"{ATTENTION}.v_proj.v_scale"], theirs[f"{ATTENTION}.v_scale"][0].float())
    assert read_settings(output)["ignore"] == ["lm_head", "model.layers.1.self_attn.o_proj"]
    assert read_settings(output)["kv_cache_scheme"]["num_bits"] == 8


def test_an_older_modelopt_folder_gives_the_same_bytes(convert, sample):
    expected = contents(convert(folder := sample("modelopt_w4a4_kv"), "nvfp4_tl"))
    older = folder.rename("older")
    config = json.loads((older / "config.json").read_text())
    del config["quantization_config"]
    (older / "config.json").write_text(json.dumps(config))
    assert contents(convert(older, "nvfp4_tl")) == expected


@pytest.mark.parametrize("name", ["modelopt_w4a4_kv", "modelopt_w4a16", "modelopt_mixed"])
def test_compressed_tensors_own_loader_reads_our_export(convert, name):
    pytest.importorskip("compressed_tensors")
    transformers = pytest.importorskip("transformers")
    model, notes = transformers.AutoModelForCausalLM.from_pretrained(
        convert(OTHER_TOOLS / name, "compressed-tensors"),
        output_loading_info=True,
    )
    assert not notes["missing_keys"]
    assert all(key.endswith(("attn.k_scale", "attn.v_scale")) for key in notes["unexpected_keys"])
    model(torch.arange(4)[None])  # which dequantizes the weights
    for key, expected in dequantized_by_its_tool(name).items():
        found = model.state_dict()[key][-4:].float()
        torch.testing.assert_close(found, expected, rtol=BF16_ROUNDING, atol=0)


@pytest.mark.parametrize(
    ("name", "twin"), [("ct_w4a4_kv", "modelopt_w4a4_kv"), ("ct_w4a16", "modelopt_w4a16")]
)
def test_our_modelopt_config_is_the_one_that_modelopt_writes(convert, name, twin):
    def configs(folder):
        older = json.loads((folder / "hf_quant_config.json").read_text())
        older["quantization"]["exclude_modules"] = None
        older["producer"]["written_by"] = None
        return older, read_settings(folder) | {"ignore": None, "producer": None}

    assert configs(convert(OTHER_TOOLS / name, "modelopt")) == configs(OTHER_TOOLS / twin)


@pytest.mark.parametrize(
    ("name", "algorithm"),
    [("ct_w4a4_kv", "NVFP4"), ("ct_w4a16", "W4A16_NVFP4"), ("ct_mixed", "NVFP4")],
)
def test_vllms_own_modelopt_loader_reads_our_config(convert, name, algorithm):
    vllm = pytest.importorskip("vllm.model_executor.layers.quantization.modelopt")
    output, layer = convert(OTHER_TOOLS / name, "modelopt"), "model.layers.0.mlp.down_proj"
    for settings in (
        read_settings(output),
        json.loads((output / "hf_quant_config.json").read_text()),
    ):
        if name in MIXED:
            config = vllm.ModelOptMixedPrecisionConfig.from_config(settings)
            assert config._resolve_quant_algo(layer) == algorithm
        else:
            config = vllm.ModelOptNvFp4Config.from_config(settings)
            assert config.quant_method == algorithm
            assert config.kv_cache_quant_algo == ("FP8" if name.endswith("kv") else None)
        assert config.is_layer_excluded("lm_head")
        assert not config.is_layer_excluded(layer)


@pytest.mark.parametrize("name", MIXED)
def test_fp8_layers_are_refused_by_name_in_our_format(refusal, name):
    message = convert_refusal(refusal, OTHER_TOOLS / name, "nvfp4_tl")
    assert f"cannot hold {ATTENTION}.k_proj (nor 7 more layers): it is FP8" in message


def test_unequal_global_scales_are_kept_by_us_and_refused_for_export(convert, refusal, sample):
    name = f"{ATTENTION}.v_proj.weight_scale_2"
    source = edit(sample("modelopt_w4a16"), {name: torch.tensor(0.5)})
    assert read_tensors(convert(source, "nvfp4_tl"))[name] == 0.5
    for target in THEIRS:
        message = convert_refusal(refusal, source, target)
        assert f"cannot hold {ATTENTION}.k_proj: its global scale is not" in message


def test_a_width_that_is_no_multiple_of_16_goes_only_to_bf16(convert, quantize, refusal, work):
    name = "model.layers.0.mlp.down_proj"
    quantize(write_model(work / "tiny", llama_tensors() | {f"{name}.weight": torch.ones(64, 5)}))
    assert f"hold {name}: its 5 columns" in convert_refusal(refusal, "tiny-nvfp4", "modelopt")
    assert read_tensors(convert("tiny-nvfp4", "bf16"))[f"{name}.weight"].tolist() == [[1] * 5] * 64


@pytest.mark.parametrize(
    ("tensors", "settings", "expected"),
    [
        ({f"{ATTENTION}.q_proj.pre_quant_scale": torch.ones(32)}, {}, "pre_quant_scale is no part"),
        ({f"{ATTENTION}.q_proj.weight_scale_2": None}, {}, "weight_scale_2 is missing"),
        ({f"{ATTENTION}.q_proj.input_scale": -torch.ones(())}, {}, "input_scale is -1.0"),
        ({f"{ATTENTION}.k_proj.k_scale": torch.zeros(())}, {}, "k_scale is 0.0"),
        ({"model.norm.weight": torch.full([32], torch.nan)}, {}, "model.norm.weight holds nan"),
        ({}, {"kv_cache_scheme": {"num_bits": 4, "type": "float"}}, "KV cache in FP4"),
        ({}, {"format_version": 2}, "format_version is 2; this release reads version 1. Upgrade"),
        ({}, {"quant_method": "gptq"}, "quant_method is 'gptq'"),
    ],
)
def test_what_cannot_be_carried_over_is_refused(refusal, sample, tensors, settings, expected):
    source = edit(sample("ours"), tensors, **settings)
    assert expected in convert_refusal(refusal, source, "compressed-tensors")


def test_an_unquantized_model_is_sent_to_quantize(refusal, source):
    assert "weight_tools quantize" in convert_refusal(refusal, source, "modelopt")


@pytest.mark.parametrize("layer", ["layers.0.mlp.experts.0.up_proj", "layers.0.mlp.up_proj"])
@pytest.mark.parametrize("target", ["compressed-tensors", "modelopt"])
def test_an_export_that_transformers_gets_wrong_says_so(run, work, layer, target):
    tensors = encode(layer, torch.randn(8, 16), "modelopt")[0]
    source = write_model(work / "tiny", tensors, {"quantization_config": {"quant_algo": "NVFP4"}})
    result = run("convert", source, "-o", work / "out", "--format", target)
    is_wrong = "experts" in layer and target == "compressed-tensors"
    assert result.status == 0 and ("transformers gives wrong output" in result.stdout) == is_wrong


def test_an_expert_that_calibration_missed_borrows_an_input_scale_only_for_export(convert, work):
    tensors, expert = {}, "layers.0.mlp.experts.{}.up_proj"
    for number, scale in enumerate([0.5, 2.0, None, 0.0]):
        tensors |= encode(expert.format(number), torch.randn(8, 16), "modelopt")[0]
        if scale is not None:
            tensors[f"{expert.format(number)}.input_scale"] = torch.tensor(scale)
    source = write_model(work / "tiny", tensors, {"quantization_config": {"quant_algo": "NVFP4"}})
    theirs, ours = (read_tensors(convert(source, name)) for name in ("modelopt", "nvfp4_tl"))
    assert [theirs[f"{expert.format(n)}.input_scale"] for n in range(4)] == [0.5, 2, 2, 2]
    assert ours.keys() == tensors.keys()


def test_attention_scales_for_each_head_are_carried_over(convert, faults, refusal, sample):
    scales = {f"{ATTENTION}.{kind}_scale": torch.rand(2, 1, 1) for kind in "qkv"}
    source = edit(sample("ct_w4a16"), scales)
    back = convert(convert(source, "nvfp4_tl"), "compressed-tensors")
    assert faults(back) == {}
    assert all(torch.equal(read_tensors(back)[name], scale) for name, scale in scales.items())
    assert read_settings(back)["kv_cache_scheme"]["strategy"] == "attn_head"
    assert "a scale for each head" in convert_refusal(refusal, source, "modelopt")


@pytest.mark.parametrize("target", THEIRS)
def test_mxfp8_keeps_its_bits(convert, sample, target):
    stored = encode(f"{ATTENTION}.o_proj", torch.randn(32, 32), "mxfp8")[0]
    source = edit(sample("modelopt_w4a16"), stored | {f"{ATTENTION}.o_proj.weight_scale_2": None})
    written = read_tensors(output := convert(source, target))
    assert all(same_bits(written[name], tensor) for name, tensor in stored.items())
    assert describe(read_settings(output)).scheme(f"{ATTENTION}.o_proj") == MXFP8
