"""The three formats' descriptions, against what the other tools wrote."""

import json

import pytest
import torch
from hypothesis import given, settings
from safetensors.torch import load_file

from nvfp4_linear import NVFP4Error
from nvfp4_linear.checkpoint.base import Contents
from nvfp4_linear.checkpoint.compressed_tensors import CompressedTensors
from nvfp4_linear.checkpoint.formats import FORMATS, describe
from nvfp4_linear.checkpoint.headers import Spec
from nvfp4_linear.checkpoint.index import Index
from nvfp4_linear.checkpoint.layer import multiplier
from nvfp4_linear.checkpoint.modelopt import ALGORITHMS
from nvfp4_linear.checkpoint.names import attention_scale_names
from nvfp4_linear.checkpoint.scheme import UNQUANTIZED, W4A4, W4A16, Storage
from tests.nvfp4_linear.checkpoint.samples import (
    JSON,
    OTHER_TOOLS,
    SAMPLES,
    damaged,
    dequantized_by_its_tool,
    settings_of,
)
from tests.nvfp4_linear.support import same_bits

LAYER = "model.layers.1.mlp.down_proj"
OLDER = json.loads((OTHER_TOOLS / "modelopt_w4a4_kv/hf_quant_config.json").read_text())
OURS = {"quant_method": "nvfp4_tl", "format_version": 1, "ignore": [], "in_features": {LAYER: 80}}


@pytest.mark.parametrize("sample", SAMPLES)
def test_the_config_tells_how_each_layer_is_stored(sample):
    form = describe(settings_of(sample))
    tensors = load_file(OTHER_TOOLS / sample / "model.safetensors")
    storages = {torch.uint8: Storage.NVFP4, torch.float8_e4m3fn: Storage.FP8}
    for name, tensor in tensors.items():
        layer, _, leaf = name.rpartition(".")
        if leaf in ("weight", "weight_packed") and layer.endswith(("_proj", "lm_head")):
            scheme = form.scheme(layer)
            assert scheme.storage == storages.get(tensor.dtype, Storage.UNQUANTIZED)
            has_scale = f"{layer}.{form.names.input_scale}" in tensors
            assert (scheme.activations == "static") == has_scale
    assert form.kv_cache == ("FP8" if sample.endswith("kv") else None)


@pytest.mark.parametrize("sample", SAMPLES)
def test_weights_equal_the_tools_own_and_are_stored_as_it_stored_them(sample):
    form = describe(settings_of(sample))
    tensors = load_file(OTHER_TOOLS / sample / "model.safetensors")
    expected = {k.removesuffix(".weight"): v for k, v in dequantized_by_its_tool(sample).items()}
    layers = [layer for layer in expected if form.scheme(layer).storage == Storage.NVFP4]
    assert layers
    index = Index({}, form, {name: Spec.of(tensor) for name, tensor in tensors.items()})
    for layer in layers:
        weight, theirs = index.layers[layer].nvfp4(tensors.get), expected[layer]
        rounding = 2 * torch.finfo(theirs.dtype).eps
        torch.testing.assert_close(weight.dequantize()[-4:], theirs.float(), rtol=rounding, atol=0)
        stored = form.stored_weight(weight)
        for name in form.names[:2]:
            assert same_bits(stored[name].contiguous(), tensors[f"{layer}.{name}"])
        name = form.names.global_scale
        torch.testing.assert_close(stored[name], tensors[f"{layer}.{name}"], rtol=2**-23, atol=0)


def test_the_older_file_says_what_the_config_says():
    older, newer = describe(OLDER), describe(settings_of("modelopt_w4a4_kv"))
    assert (older.name, older.kv_cache, older.schemes) == ("modelopt", "FP8", {W4A4})
    for layer in (LAYER, "lm_head", "model.layers.1.self_attn.q_proj"):
        assert older.scheme(layer) == newer.scheme(layer)


@pytest.mark.parametrize(
    ("sample", "pattern", "matches"),
    [
        ("modelopt_w4a16", "model.layers.1.mlp*", True),
        ("modelopt_w4a16", "*down_proj", True),
        ("modelopt_w4a16", "layers.1.mlp", True),
        ("modelopt_w4a16", "model.language_model.layers.1*", True),
        ("modelopt_w4a16", "layers.1*", False),
        ("modelopt_w4a16", "mlp.down", False),
        ("ct_w4a16", LAYER, True),
        ("ct_w4a16", "re:.*mlp", True),
        ("ct_w4a16", "re:mlp", False),
        ("ct_w4a16", "model.layers.1.mlp", False),
        ("ct_w4a16", "*down_proj", False),
    ],
)
def test_each_tools_ignore_rules(sample, pattern, matches):
    form = describe(settings_of(sample) | {"ignore": [pattern]})
    assert form.scheme(LAYER) == (UNQUANTIZED if matches else W4A16)


def test_modelopt_lists_experts_under_their_holder():
    layers = {"layers.0.mlp.experts": {"quant_algo": "NVFP4"}}
    form = describe({"quant_algo": "MIXED_PRECISION", "quantized_layers": layers})
    assert form.scheme("layers.0.mlp.experts.7.up_proj") == W4A4
    assert form.scheme("layers.0.mlp.gate") == UNQUANTIZED


def test_modelopt_without_input_activations_is_weight_only():
    assert describe(settings_of("modelopt_w4a16") | {"quant_algo": "NVFP4"}).schemes == {W4A16}


def test_kv_scales_have_one_name_of_ours():
    ours, theirs = "layers.0.self_attn.v_proj.v_scale", "layers.0.self_attn.v_scale"
    assert attention_scale_names(theirs) == attention_scale_names(ours) == [ours]
    assert CompressedTensors.stored_attention_name(ours) == theirs
    assert attention_scale_names("layers.0.self_attn.v_proj.weight_scale") == []


@pytest.mark.parametrize("value", [0.0, -1.0, float("nan"), float("inf"), 1e-45])
def test_a_divisor_that_is_no_scale_is_refused_by_its_own_name(value):
    with pytest.raises(NVFP4Error, match=r"fc\.weight_global_scale is"):
        multiplier(torch.tensor([value]), "fc.weight_global_scale")


@pytest.mark.parametrize("name", ["modelopt", "compressed-tensors"])
@pytest.mark.parametrize("algorithms", [[name] for name in ALGORITHMS] + [list(ALGORITHMS)])
def test_a_written_config_reads_back(name, algorithms):
    schemes = {f"layers.{at}.fc": ALGORITHMS[key] for at, key in enumerate(algorithms)}
    contents = Contents(schemes, {}, ["layers.0.odd[0]"], has_kv_scales=True)
    target = FORMATS[name]
    for config in (target.quantization_config(contents), *target.other_files(contents).values()):
        form = describe(config)
        assert {layer: form.scheme(layer) for layer in schemes} == schemes
        assert (form.scheme("layers.0.odd[0]"), form.kv_cache) == (UNQUANTIZED, "FP8")


def group(**changes):
    numbers = settings_of("ct_w4a16")["config_groups"]["group_0"]["weights"] | changes
    return {"config_groups": {"g": {"targets": ["Linear"], "weights": numbers}}}


@pytest.mark.parametrize(
    ("sample", "changes", "expected"),
    [
        ("ct_w4a16", {"quant_method": "awq"}, "quant_method is 'awq'"),
        ("ct_w4a16", group(type="int"), "g.weights is 'int4"),
        ("ct_w4a16", group(group_size=64), "group size 64"),
        ("ct_w4a16", group(actorder="group"), "reordered"),
        ("ct_w4a16", group() | {"format": "dense"}, "format is 'dense'"),
        ("ct_w4a16", {"transform_config": {"config_groups": {}}}, "transform_config"),
        ("ct_w4a16", {"sparsity_config": {"format": "sparse-bitmask"}}, "sparsity_config"),
        ("ct_w4a16", {"ignore": ["re:("]}, "ignore: .* not a valid regular expression"),
        ("modelopt_w4a16", {"quant_algo": "NVFP4_AWQ"}, "quant_algo is 'NVFP4_AWQ'"),
        ("modelopt_w4a16", {"group_size": 32}, "group_size is 32"),
        ("modelopt_w4a16", {"pre_quant_scale": True}, "pre_quant_scale"),
        ("modelopt_w4a16", {"weight_scale_encoding": "csf"}, "weight_scale_encoding"),
    ],
)
def test_what_would_change_the_weights_meaning_is_refused(sample, changes, expected):
    with pytest.raises(NVFP4Error, match=expected):
        describe(settings_of(sample) | changes)


@settings(max_examples=600)
@given(damaged([*map(settings_of, SAMPLES), OLDER, OURS]) | JSON)
def test_any_config_is_read_or_refused_with_our_own_error(config):
    try:
        form = describe(config)
    except NVFP4Error as error:
        assert "config.json" in str(error)
    else:
        assert form.scheme(LAYER) in form.schemes | {UNQUANTIZED}
