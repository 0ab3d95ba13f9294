"""Which checkpoints the plugin claims, and what it costs a process that does not use it."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.integration import engine
from tests.integration.engine import FLAG

FOREIGN = Path(__file__).parent / "foreign"  # configs that ModelOpt and llm-compressor wrote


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


def write_foreign(folder, name):
    config = json.loads((FOREIGN / "modelopt_w4a4.json").read_text())
    if name == "compressed-tensors":
        config = json.loads((FOREIGN / "ct_w4a16.json").read_text())
    elif name == "older modelopt":
        del config["quantization_config"]
        shutil.copy(FOREIGN / "hf_quant_config.json", folder)
    elif name == "fp8":
        config["quantization_config"] = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("name", "vllm_method"),
    [
        ("modelopt", "modelopt_fp4"),
        ("older modelopt", "modelopt_fp4"),
        ("compressed-tensors", "compressed-tensors"),
        ("fp8", "fp8"),
    ],
)
def test_a_foreign_checkpoint_is_refused_under_our_flag_only(run, tmp_path, name, vllm_method):
    write_foreign(tmp_path, name)
    assert "this checkpoint is already quantized" in run(engine.load, tmp_path, **FLAG).refusal
    assert run(chosen_method, tmp_path).value == vllm_method


def test_an_unquantized_checkpoint_is_left_alone_without_our_flag(run, original):
    settings = {"nvfp4_tl": {"activations": "auto"}}
    held = run(engine.load, original("qwen3"), additional_config=settings).value
    assert all(tensor.is_floating_point() for tensor in held.values())
