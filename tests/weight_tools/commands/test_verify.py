import json
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nvfp4_linear.checkpoint.formats import describe
from tests.nvfp4_linear.checkpoint.samples import OTHER_TOOLS, SAMPLES, damaged
from tests.nvfp4_linear.support import DATA
from tests.weight_tools.support import (
    CONFIG,
    edit,
    llama_tensors,
    read_settings,
    read_tensors,
    write_model,
)

pytest.importorskip("transformers")

ONE_OF_EACH = ["ours", "modelopt_w4a4_kv", "ct_w4a4_kv"]
LAYER = "model.layers.0.mlp.down_proj"


@pytest.mark.parametrize("folder", [*(OTHER_TOOLS / name for name in SAMPLES), DATA / "format_v1"])
def test_a_sound_checkpoint_passes(run, folder):
    result = run("verify", folder)
    assert result.status == 0
    assert result.stdout.startswith(f"{folder} is sound")
    assert result.stdout.count("\n") == 1


def poisoned(tensor):
    """With a NaN in it, or None for codes, of which every value is valid."""
    if tensor.dtype == torch.uint8:
        return None
    tensor = tensor.clone()
    tensor.view(-1).view(torch.uint8)[-4:] = 0xFF
    return tensor


DAMAGE = {
    "missing": lambda tensor: None,
    "shape": lambda tensor: torch.cat([torch.atleast_1d(tensor)] * 2),
    "type": lambda tensor: torch.ones(tensor.shape, dtype=torch.int16),
    "values": poisoned,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", [*ONE_OF_EACH, "ct_mixed", "modelopt_mixed"])
def test_damage_to_any_tensor_is_named(faults, sample, name, damage):
    folder = sample(name)
    sound = read_tensors(folder)
    kinds = "layers.0.mlp.down", "layers.0.self_attn.k_", "model.norm", "lm_head"
    for key in [key for key in sound if any(kind in key for kind in kinds)]:
        if (name, damage) == ("ours", "missing") and key.endswith("input_scale"):
            continue  # it is optional
        found = faults(edit(folder, sound | {key: DAMAGE[damage](sound[key])}))
        assert len(found) == 1, key
        assert key.rpartition(".")[0] in next(iter(found.values())), key


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_every_fault_is_listed_a_whole_missing_layer_included(run, sample, name):
    folder = sample(name)
    gone = dict.fromkeys(key for key in read_tensors(folder) if key.startswith(LAYER))
    scale = f"model.layers.1.mlp.up_proj.{describe(read_settings(folder)).names.global_scale}"
    result = run("verify", edit(folder, gone | {scale: torch.tensor(0.0)}))
    assert result.status == 1
    assert "has 2 faults" in result.stdout
    assert f"{LAYER}.weight is missing" in result.stdout
    assert f"{scale} is 0.0" in result.stdout


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_the_tensors_overrule_an_ignore_list(faults, sample, name):
    """It names a quantized layer, and forgets one in floats."""
    assert faults(edit(sample(name), ignore=["lm_head", LAYER])) == {}


@pytest.mark.parametrize(("columns", "expected"), [(72, "beyond column 72"), (96, "[32, 80]")])
def test_a_wrong_true_width(faults, sample, columns, expected):
    folder = sample("ours")
    widths = read_settings(folder)["in_features"] | {LAYER: columns}
    assert expected in faults(edit(folder, in_features=widths))[LAYER]


def test_a_folder_that_cannot_be_read_is_one_fault(faults, sample):
    folder = sample("ct_w4a16")
    (folder / "model.safetensors").write_bytes(b"\x10")
    assert "model.safetensors is truncated" in faults(folder)[str(folder)]


def test_what_was_not_checked_is_said(run, sample, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    result = run("verify", sample("ct_w4a16"))
    assert result.status == 0
    assert "not compared with the model's own list: transformers 5 is not" in result.stdout


def test_layers_that_the_config_leaves_out_are_warned_of(run, sample):
    path = sample("ours") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"num_hidden_layers": 1}))
    assert "no use for model.layers.1." in run("verify", path.parent).stdout


@pytest.mark.parametrize("command", [["inspect"], ["convert", "-o", "out", "--format", "bf16"]])
def test_the_other_commands_refuse_a_model_that_is_not_whole(refusal, faults, sample, command):
    folder = edit(sample("ours"), {"model.norm.weight": None})
    assert faults(folder)["model.norm"] in refusal(folder, *command[1:], command=command[0])


@pytest.mark.parametrize(
    "config, cause",
    [
        ({}, "is missing"),
        ({"num_hidden_layers": 32}, "gives 32 blocks to 3 tensors"),
        ({"architectures": ["MixtralForCausalLM"], "num_local_experts": 1000}, "experts' matrices"),
    ],
)
def test_a_fragment_of_a_model_is_converted_with_a_warning(run, work, config, cause):
    tensors = {n: x for n, x in llama_tensors().items() if ".0.mlp." in n}
    assert cause in run("quantize", write_model(work / "part", tensors, CONFIG | config)).stderr
    result = run("convert", "part-nvfp4", "-o", "out", "--format", "bf16")
    assert cause in result.stdout and read_tensors(work / "out").keys() == tensors.keys()
    assert "3 in NVFP4" in run("inspect", "part-nvfp4").stdout


def test_a_fragment_in_mistrals_layout_is_converted_with_a_warning(run, quantize, work):
    layers = "tok_embeddings", "layers.0.feed_forward.w1"
    tensors = {f"{layer}.weight": torch.ones(64, 64) for layer in layers}
    sizes = dict.fromkeys(("dim", "hidden_dim", "head_dim", "vocab_size"), 64)
    counts = dict.fromkeys(("n_layers", "n_heads", "n_kv_heads"), 1)
    folder = write_model(work / "part", tensors, sizes | counts)
    (folder / "config.json").rename(folder / "params.json")
    (folder / "model.safetensors").rename(folder / "consolidated.safetensors")
    quantize(folder)
    assert "is missing" in run("convert", "part-nvfp4", "-o", "out", "--format", "bf16").stdout


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"model.norm.weight": None}, "model.norm.weight is missing"),
        ({"model.layers.0.mlp.up_proj.bias": torch.ones(8)}, "up_proj.bias has no place"),
    ],
)
def test_quantize_first_warns_of_a_result_that_will_not_load(run, convert, sample, change, cause):
    floats = convert(sample("ours"), "bf16")
    assert "will not load" not in run("quantize", floats, "--dry-run").stdout
    tensors = {n: x for n, x in (read_tensors(floats) | change).items() if x is not None}
    write_model(floats, tensors, json.loads((floats / "config.json").read_text()))
    first_line = run("quantize", floats).stderr.partition("\n")[0]
    assert "will not load" in first_line and cause in first_line


@pytest.mark.parametrize("attention", ["self_attn", "linear_attn"])
def test_only_an_attention_with_a_cache_needs_its_scales(run, sample, attention):
    keys = {f"model.layers.2.{attention}.k_proj.weight": torch.ones(32, 64)}
    printed = run("verify", edit(sample("ct_w4a4_kv"), keys)).stdout
    assert ("no KV-cache scales" in " ".join(printed.split())) == (attention == "self_attn")


def test_names_print_as_plain_text(run, sample):
    folder = edit(sample("ours"), {"[/red]\x1b[2J.weight": torch.full([2], torch.nan)})
    assert r"[/red]\x1b[2J.weight holds nan" in run("verify", folder).stdout


@given(data=st.data())
def test_any_config_gives_a_verdict(faults, sample, work, data):
    folder = work / "ct_mixed" if (work / "ct_mixed").exists() else sample("ct_mixed")
    config = json.loads((OTHER_TOOLS / "ct_mixed/config.json").read_text())
    (folder / "config.json").write_text(json.dumps(data.draw(damaged([config]))))
    assert all(faults(folder).values())
