"""verify, inspect, convert, vLLM and transformers agree about generated checkpoints.

A sound one gives the weights that it was made from; a damaged one is refused by the same name.
A few start a real engine. With NVFP4_TL_SWEEP=N, N are generated, and all start one.
"""

import json
import os
import random
import re
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from transformers import AutoModelForCausalLM

import nvfp4_tl.transformers  # noqa: F401
from nvfp4_linear import NVFP4Error
from nvfp4_linear.checkpoint.names import unit_of
from tests.integration import engine
from tests.integration.checkpoints import (
    PROMPT,
    assert_matches_model,
    edited,
    read,
    write_original,
)
from tests.integration.engine import FLAG
from tests.nvfp4_linear.checkpoint.layouts import E4M3, FP8, encode, stack
from tests.nvfp4_linear.checkpoint.samples import settings_of
from weight_tools.model.faults import verify_checkpoint
from weight_tools.model.summary import summarize
from weight_tools.rewrite.from_nvfp4 import convert_checkpoint

SWEEP = int(os.environ.get("NVFP4_TL_SWEEP", 0))
SEEDS = range(SWEEP or 24)
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
CONFIGS = {
    "ours": {"quant_method": "nvfp4_tl", "format_version": 1, "ignore": []},
    "modelopt": MODELOPT,
    "modelopt that ignores too much": MODELOPT | {"ignore": ["*.mlp.*"]},
    "fp8": MODELOPT | {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "compressed-tensors": settings_of("ct_mixed"),
}


class Case(NamedTuple):
    folder: Path
    dense: Path  # the same model in floats
    culprit: str | None  # the layer or tensor at fault
    has_fp8: bool


def generate(original, work, seed):
    torch.manual_seed(seed)
    dice = random.Random(seed)
    kind = dice.choice(list(CONFIGS))
    nvfp4 = "compressed-tensors" if kind == "compressed-tensors" else "modelopt"
    others = [None] if kind == "ours" or dice.random() < 0.5 else [None, *dice.sample(list(FP8), 2)]
    with edited(original, work / "dense") as (dense, _):
        tensors, styles = dict(dense), {}
        for layer in [name.removesuffix(".weight") for name in dense if "_proj." in name]:
            choices = [nvfp4] if ".experts." in layer else [nvfp4, *others]
            if style := styles.setdefault(unit_of(layer), dice.choice(choices)):
                weight = tensors.pop(f"{layer}.weight")
                stored, dense[f"{layer}.weight"] = encode(layer, weight, style)
                tensors |= stored
    for name in dice.choice([[], ["k_scale", "v_scale"], ["q_scale", "prob_scale", "kv_scale"]]):
        tensors[f"model.layers.0.self_attn.{name}"] = torch.ones(dice.choice([(), (4, 1, 1)]))
    if dice.random() < 0.5:
        stack(
            tensors,
            dice.choice(["{parent}.{leaf}", "{parent}.experts.{leaf}"]),
            dice.random() < 0.5,
        )
    culprit = damage(tensors, dice) if seed % 2 else None
    with edited(original, work / "stored") as (stored, config):
        stored.clear()
        stored |= tensors
        config["quantization_config"] = CONFIGS[kind]
    return Case(
        work / "stored", work / "dense", culprit, not FP8.keys().isdisjoint(styles.values())
    )


def damage(tensors, dice):
    """Gives a pattern for what every refusal must name."""
    name = dice.choice(sorted(n for n in tensors if n.endswith(("weight_scale", "scale_2"))))
    layer = name.rpartition(".")[0]
    match dice.randrange(7):
        case 0:
            del tensors[name]
        case 1:
            tensors[name] = torch.ones(7, 3, 5)
        case 2:
            tensors[f"{layer}.pre_quant_scale"] = torch.ones(64)
        case 3:
            tensors["model.norm.weight"] = tensors["model.norm.weight"].to(E4M3)
            return r"model\.norm"
        case 4:
            tensors["lm_head.weight"] = torch.ones(128, 32, dtype=torch.uint8)
            return "lm_head"
        case 5:
            tensors["model.layers.0.input_layernorm.bias"] = torch.ones(64)
            return r"input_layernorm\.bias has no place"
        case 6:
            tensors["model.layers.0.mlp.side.weight"] = torch.ones(4, 64)
            return r"side\.weight has no place"
    return r"layers\.0\..*_proj"


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    sizes = {
        "hidden_size": 64,
        "moe_intermediate_size": 32,
        "num_experts": 3,
        "num_hidden_layers": 1,
    }
    original = write_original(tmp_path_factory.mktemp("original"), "qwen3_moe", **sizes)
    with edited(original, original) as (tensors, config):  # so that dequantized weights are exact
        tensors |= {name: tensor.float() for name, tensor in tensors.items()}
        config["dtype"] = "float32"
    return [generate(original, tmp_path_factory.mktemp("case"), seed) for seed in SEEDS]


def refusal_of(function, *args):
    try:
        function(*args)
    except NVFP4Error as error:
        return str(error)
    return None


def refusals_before_vllm_builds_a_model(folders):
    from transformers import AutoConfig

    from nvfp4_tl.vllm.config import NVFP4Config

    def refusal(folder):
        hf_config = AutoConfig.from_pretrained(folder)
        config = NVFP4Config(hf_config.quantization_config)
        config.maybe_update_config(str(folder), hf_config)
        return config.damage or refusal_of(config.account.check)

    return list(map(refusal, folders))


@pytest.fixture(scope="module")
def vllms_refusals(run, cases):
    return run(refusals_before_vllm_builds_a_model, [case.folder for case in cases]).value


def is_for_our_quantizer(case):
    """transformers has a quantizer of its own for the other method."""
    config = json.loads((case.folder / "config.json").read_text())
    return config["quantization_config"]["quant_method"] != "compressed-tensors"


@pytest.mark.parametrize("seed", SEEDS[1::2])
def test_all_refuse_a_damaged_one_alike(cases, vllms_refusals, tmp_path, seed):
    case = cases[seed]
    refusals = {
        verify_checkpoint(str(case.folder)).faults[0].message,
        refusal_of(summarize, str(case.folder)),
        refusal_of(convert_checkpoint, str(case.folder), tmp_path / "bf16", "bf16"),
        vllms_refusals[seed],
    }
    if is_for_our_quantizer(case):
        refusals.add(refusal_of(AutoModelForCausalLM.from_pretrained, case.folder))
    (refusal,) = refusals
    assert re.search(case.culprit, refusal)


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_all_take_a_sound_one_alike(run, cases, vllms_refusals, tmp_path, seed):
    case = cases[seed]
    assert verify_checkpoint(str(case.folder)).faults == []
    assert summarize(str(case.folder), str(case.dense)).weight_error == 0
    assert vllms_refusals[seed] is None
    convert_checkpoint(str(case.folder), tmp_path / "bf16", "bf16")
    rounded = {name: tensor.bfloat16() for name, tensor in read(case.dense)[0].items()}
    torch.testing.assert_close(read(tmp_path / "bf16")[0], rounded, atol=0, rtol=0)

    expected = AutoModelForCausalLM.from_pretrained(case.dense)
    if is_for_our_quantizer(case):
        model = AutoModelForCausalLM.from_pretrained(case.folder)
        with torch.no_grad():
            logprobs = model(torch.tensor([PROMPT])).logits[0].log_softmax(dim=-1)
        assert_matches_model((PROMPT, logprobs), expected)
        model.save_pretrained(tmp_path / "saved")
        assert summarize(str(tmp_path / "saved"), str(case.dense)).weight_error == 0
    if not case.has_fp8 and (SWEEP or seed < 6):  # vLLM's FP8 methods round the activations
        assert_matches_model(run(engine.ask, case.folder, **FLAG).value, expected)
