"""A checkpoint that is calibrated for FP4 activations has every loader search their scales."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import nvfp4_linear
import nvfp4_tl.transformers  # noqa: F401
from nvfp4_linear.backends.reference import rounded_tokens
from tests.integration import engine
from tests.integration.checkpoints import write_quantized
from tests.weight_tools.tiny import write_prose, write_tiny
from weight_tools.rewrite.from_floats import Text
from weight_tools.rewrite.from_nvfp4 import convert_checkpoint

LAYER = "model.layers.0.mlp.down_proj"
SETTINGS = {None: "auto-search", "fp4": "fp4-search", "a16": "a16"}  # by what the user gives


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("search")
    original = write_tiny(root / "tiny", max_position_embeddings=64)
    text = Text(write_prose(root / "text.txt", seed=0), 64)
    return write_quantized(original, root / "out", text=text, fp4_activations=True)


def settings_in(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def test_it_is_version_1_and_stays_as_it_is_when_converted(folder, tmp_path):
    expected = {"format_version": 1, "activations": "auto", "fp4_scales": "search"}
    assert expected.items() <= settings_in(folder).items()
    convert_checkpoint(str(folder), tmp_path / "again", "nvfp4_tl")
    assert settings_in(tmp_path / "again") == settings_in(folder)


@pytest.mark.parametrize("given", SETTINGS)
def test_transformers_and_the_library_load_it_and_save_it(folder, tmp_path, given):
    config = AutoConfig.from_pretrained(folder)
    config.quantization_config |= {"activations": given} if given else {}
    model = AutoModelForCausalLM.from_pretrained(folder, config=config, dtype=torch.float32)
    layer, x = model.get_submodule(LAYER), torch.randn(4, config.intermediate_size)
    assert layer.activations == SETTINGS[given]
    torch.testing.assert_close(layer(x), rounded_tokens(x, SETTINGS[given]) @ layer.dequantize().T)

    nvfp4_linear.save(model, tmp_path / "saved")
    model.save_pretrained(tmp_path / "pretrained")
    assert settings_in(tmp_path / "pretrained")["fp4_scales"] == "search"
    del config.quantization_config
    for path, activations in (tmp_path / "saved", None), (tmp_path / "pretrained", given):
        blank = AutoModelForCausalLM.from_config(config)
        loaded = nvfp4_linear.load(blank, path, activations=activations)
        assert loaded.get_submodule(LAYER).activations == SETTINGS[given]


def serve_in_fp4(folder):
    started = engine.start(folder, additional_config={"nvfp4_tl": {"activations": "fp4"}})
    return engine.model_of(started).get_submodule(LAYER).quant_method.settings.activations


def test_vllm_keeps_the_search_under_the_users_precision(run, folder):
    assert run(serve_in_fp4, folder).value == "fp4-search"
