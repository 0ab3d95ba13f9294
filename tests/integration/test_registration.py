"""Which checkpoints the plugin claims, and what it costs a process that does not use it."""

import subprocess
import sys

import pytest

from tests.integration import engine
from tests.integration.checkpoints import edited
from tests.integration.engine import FLAG
from tests.nvfp4_linear.checkpoint.samples import OTHER_TOOLS


def register_again():
    from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS

    import nvfp4_tl

    nvfp4_tl.register()
    return QUANTIZATION_METHODS.count("nvfp4_tl")


def test_registering_twice_is_harmless(run):
    assert run(register_again).value == 1


def test_registering_does_not_import_tilelang(environment):
    code = "import sys, nvfp4_tl; nvfp4_tl.register(); print('tilelang' in sys.modules)"
    result = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=False
    )
    assert result.stdout.splitlines()[-1:] == ["False"], result.stderr


def chosen_method(folder, **options):
    from vllm.config import ModelConfig

    return ModelConfig(str(folder), skip_tokenizer_init=True, **options).quantization


@pytest.mark.parametrize(
    ("sample", "is_older", "vllm_method"),
    [
        ("modelopt_w4a4_kv", False, "modelopt_fp4"),
        ("modelopt_w4a4_kv", True, "modelopt_fp4"),
        ("modelopt_mixed", False, "modelopt_mixed"),
        ("ct_w4a16", False, "compressed-tensors"),
    ],
)
def test_another_tools_checkpoint_is_left_to_vllm_without_our_flag(
    run, tmp_path, sample, is_older, vllm_method
):
    with edited(OTHER_TOOLS / sample, tmp_path) as (_, config):
        if is_older:
            del config["quantization_config"]
    assert run(chosen_method, tmp_path).value == vllm_method


@pytest.mark.parametrize(
    ("settings", "finding"),
    [
        ({"quant_method": "fp8", "activation_scheme": "dynamic"}, "with quant_method 'fp8'"),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, "with FP8 W8A8 in the modelopt format"),
        ({"quant_method": "modelopt", "quant_algo": "MXFP8"}, "with MXFP8 in the modelopt format"),
    ],
)
def test_any_other_quantization_is_refused_under_our_flag_only(run, tmp_path, settings, finding):
    with edited(OTHER_TOOLS / "original", tmp_path) as (_, config):
        config["quantization_config"] = settings
    assert finding in run(engine.load, tmp_path, **FLAG).refusal
    assert run(chosen_method, tmp_path).value.startswith(settings["quant_method"])


def test_an_unquantized_checkpoint_is_left_alone_without_our_flag(run, original):
    settings = {"nvfp4_tl": {"activations": "auto"}}
    held = run(engine.load, original("qwen3"), additional_config=settings).value
    assert all(tensor.is_floating_point() for tensor in held.values())
