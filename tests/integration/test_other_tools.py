"""ModelOpt's and llm-compressor's checkpoints are served as they are, under our flag."""

import json
from functools import partial

import pytest
import torch

from nvfp4_linear.checkpoint.modelopt import SETTINGS_FILE
from tests.integration import engine
from tests.integration.checkpoints import edited, read
from tests.integration.engine import FLAG
from tests.integration.other_tools import assert_matches_its_tool, dequantized, kv_scales
from tests.nvfp4_linear.checkpoint.samples import OTHER_TOOLS, SAMPLES, dequantized_by_its_tool

ATTENTION = "model.layers.0.self_attn"
MLP = "model.layers.0.mlp"
OURS, PLAIN = "NVFP4LinearMethod", "UnquantizedLinearMethod"
# For qkv_proj, o_proj, gate_up_proj and down_proj of each block.
METHODS = {
    "modelopt_w4a4_kv": [OURS] * 4 + [PLAIN] * 2 + [OURS] * 2,
    "modelopt_w4a16": [OURS] * 8,
    "ct_w4a4_kv": [OURS] * 5 + [PLAIN] + [OURS] * 2,
    "ct_w4a16": [OURS] * 8,
    **{
        sample: [fp8, fp8, OURS, OURS, fp8, fp8, PLAIN, PLAIN]
        for sample, fp8 in (
            ("modelopt_mixed", "ModelOptLinearMethod"),
            ("ct_mixed", "CompressedTensorsLinearMethod"),
        )
    },
}


def serve(folder, **options):
    """Gives the answer, each linear's method, and each attention's cache type and scales."""
    llm = engine.start(folder, **FLAG, **options)
    methods, caches = [], []
    for block in engine.model_of(llm).model.layers:
        attention, mlp = block.self_attn, block.mlp
        linears = attention.qkv_proj, attention.o_proj, mlp.gate_up_proj, mlp.down_proj
        methods += [type(linear.quant_method).__name__ for linear in linears]
        cache = attention.attn
        caches.append((cache.kv_cache_dtype[:3], cache._k_scale_float, cache._v_scale_float))
    return engine.answer(llm), methods, caches


@pytest.mark.parametrize("sample", SAMPLES)
def test_the_expected_weights_are_the_tools_own(sample):
    tensors, _ = read(OTHER_TOOLS / sample)
    for name, rows in dequantized_by_its_tool(sample).items():
        ours = dequantized(tensors, name.removesuffix(".weight"))[-4:]
        torch.testing.assert_close(ours.to(rows.dtype), rows)


def test_global_scales_in_16_bits(run, tmp_path):
    with edited(OTHER_TOOLS / "modelopt_w4a16", tmp_path) as (tensors, _):
        tensors |= {name: x.bfloat16() for name, x in tensors.items() if name.endswith("_scale_2")}
    assert_matches_its_tool(run(serve, tmp_path).value[0], tmp_path, False)


@pytest.mark.parametrize("sample", SAMPLES)
def test_a_sample(run, sample):
    folder, fp8_cache = OTHER_TOOLS / sample, sample.endswith("_kv")
    answer, methods, caches = run(serve, folder).value
    assert_matches_its_tool(answer, folder, fp8_cache)
    assert methods == METHODS[sample]
    if fp8_cache:
        assert caches == [("fp8", *kv_scales(read(folder)[0], block)) for block in (0, 1)]
        assert caches[0][1:] != (1, 1)


def activations_of(folder, **options):
    block = engine.model_of(engine.start(folder, **FLAG, **options)).model.layers[0]
    return block.mlp.down_proj.quant_method.settings.activations


@pytest.mark.parametrize("given, expected", [({}, "a16"), ({"activations": "auto"}, "auto")])
def test_a_weight_only_checkpoint_stays_so_unless_told_otherwise(run, given, expected):
    outcome = run(activations_of, OTHER_TOOLS / "ct_w4a16", additional_config={"nvfp4_tl": given})
    assert outcome.value == expected


def test_an_older_modelopt_folder_has_its_settings_in_a_file_of_their_own(run, tmp_path):
    with edited(OTHER_TOOLS / "modelopt_w4a4_kv", tmp_path) as (_, config):
        del config["quantization_config"]
    answer, methods, _ = run(serve, tmp_path).value
    assert_matches_its_tool(answer, tmp_path, fp8_cache=True)
    assert methods == METHODS["modelopt_w4a4_kv"]


def test_mixed_layers_may_be_listed_in_that_file_alone(run, tmp_path):
    with edited(OTHER_TOOLS / "modelopt_mixed", tmp_path) as (_, config):
        del config["quantization_config"]["quantized_layers"]
    assert "quantized_layers" in json.loads((tmp_path / SETTINGS_FILE).read_text())["quantization"]
    answer, methods, _ = run(serve, tmp_path).value
    assert_matches_its_tool(answer, tmp_path)
    assert methods == METHODS["modelopt_mixed"]


@pytest.mark.parametrize(
    "ignore",
    [["lm_head", r"re:.*\.1\.self_attn\.o_proj$"], ["lm_head"]],
    ids=["by a pattern", "by an oversight"],
)
def test_a_layer_left_alone(run, tmp_path, ignore):
    with edited(OTHER_TOOLS / "ct_w4a4_kv", tmp_path) as (_, config):
        config["quantization_config"] |= {"ignore": ignore, "kv_cache_scheme": None}
    answer, methods, _ = run(serve, tmp_path).value
    assert_matches_its_tool(answer, tmp_path)
    assert methods == METHODS["ct_w4a4_kv"]


def test_a_named_cache_type_overrules_the_checkpoint(run):
    options = {"dtype": "bfloat16", "kv_cache_dtype": "bfloat16"}
    *_, caches = run(serve, OTHER_TOOLS / "ct_w4a4_kv", **options).value
    assert caches == [("bfl", 1, 1)] * 2


def write_unequal(sample, folder):
    kind = "weight_global_scale" if sample.startswith("ct") else "weight_scale_2"
    with edited(OTHER_TOOLS / sample, folder) as (tensors, _):
        for layer, factor in (f"{ATTENTION}.k_proj", 2), (f"{ATTENTION}.v_proj", 4):
            tensors[f"{layer}.{kind}"] *= factor
        tensors[f"{MLP}.up_proj.{kind}"] *= 2


def test_fused_parts_keep_their_own_global_scales(run, tmp_path):
    write_unequal("modelopt_w4a16", tmp_path)
    assert_matches_its_tool(run(serve, tmp_path).value[0], tmp_path)


def test_two_ranks_share_a_checkpoint_with_unequal_scales(run, tmp_path, port):
    write_unequal("ct_w4a16", tmp_path)
    with edited(tmp_path, tmp_path) as (tensors, config):
        config["intermediate_size"] = 64  # of 80, which two ranks cannot share in whole blocks
        for name, tensor in tensors.items():
            if ".mlp." in name and tensor.ndim == 2:
                columns = tensor.shape[1] * 64 // 80
                tensors[name] = tensor[:, :columns] if "down_proj" in name else tensor[:64]
    ranks = (partial(engine.serve_as_rank, tmp_path, rank, 2, port, **FLAG) for rank in (0, 1))
    for outcome in run.together(*ranks):
        assert_matches_its_tool(outcome.value[0], tmp_path)


def test_weights_can_be_reloaded(run, tmp_path):
    folder = OTHER_TOOLS / "ct_w4a4_kv"
    with edited(folder, tmp_path) as (tensors, _):
        tensors[f"{ATTENTION}.v_proj.weight_packed"].zero_()
        tensors[f"{MLP}.down_proj.weight_global_scale"] *= 2
        tensors[f"{ATTENTION}.v_scale"] *= 3
    answer = run(engine.serve_after_reloading, tmp_path, folder).value
    assert_matches_its_tool(answer, folder, fp8_cache=True)


def test_dummy_weights(run, tmp_path):
    _, config = read(OTHER_TOOLS / "ct_w4a4_kv")
    (tmp_path / "config.json").write_text(json.dumps(config))
    (_, logprobs), methods, _ = run(serve, tmp_path, load_format="dummy").value
    assert logprobs.isfinite().all()
    assert methods == METHODS["ct_w4a4_kv"]


@pytest.mark.parametrize(
    ("sample", "name"),
    [
        ("ct_w4a16", f"{ATTENTION}.k_proj.weight_global_scale"),
        ("ct_w4a16", "model.norm.weight"),
        ("ct_w4a4_kv", f"{MLP}.up_proj.input_global_scale"),
        ("ct_mixed", f"{ATTENTION}.v_proj.weight_scale"),
        ("modelopt_mixed", f"{ATTENTION}.o_proj.input_scale"),
    ],
)
def test_a_missing_tensor(run, tmp_path, sample, name):
    with edited(OTHER_TOOLS / sample, tmp_path) as (tensors, _):
        del tensors[name]
    refusal = run(serve, tmp_path).refusal
    assert f"{name} is missing" in refusal or f"lacks {name}. " in refusal


@pytest.mark.parametrize(
    ("sample", "name", "damage", "finding"),
    [
        ("ct_w4a16", f"{MLP}.up_proj.weight_global_scale", torch.zeros_like, "is 0.0"),
        ("modelopt_w4a16", f"{MLP}.up_proj.weight_scale", torch.Tensor.float, "is float32 [80, 2]"),
        ("ct_mixed", f"{ATTENTION}.k_proj.weight", torch.Tensor.bfloat16, "is bfloat16"),
    ],
)
def test_a_damaged_tensor(run, tmp_path, sample, name, damage, finding):
    with edited(OTHER_TOOLS / sample, tmp_path) as (tensors, _):
        tensors[name] = damage(tensors[name])
    assert f"{name} {finding}" in run(serve, tmp_path).refusal


def test_a_fused_layer_of_two_precisions(run, tmp_path):
    layer, fp8 = f"{MLP}.up_proj", torch.float8_e4m3fn
    with edited(OTHER_TOOLS / "modelopt_mixed", tmp_path) as (tensors, config):
        config["quantization_config"]["quantized_layers"][layer] = {"quant_algo": "FP8"}
        tensors[f"{layer}.weight"] = dequantized(tensors, layer).to(fp8)
        tensors[f"{layer}.weight_scale"] = tensors.pop(f"{layer}.weight_scale_2")
    assert f"{MLP}.gate_proj is NVFP4 W4A4, {layer} is FP8 W8A8" in run(serve, tmp_path).refusal
