"""Without our flag, vLLM's own configs and weight loaders serve what the tool writes."""

import sys
from unittest import mock

import pytest
import torch

from tests.integration import engine
from tests.integration.checkpoints import read, write_quantized
from tests.integration.other_tools import assert_matches_its_tool
from tests.nvfp4_linear.checkpoint.samples import OTHER_TOOLS
from tests.weight_tools.tiny import write_prose, write_tiny
from weight_tools.rewrite.from_floats import Text
from weight_tools.rewrite.from_nvfp4 import convert_checkpoint


def serve_by_vllm(folder):
    """Its NVFP4 kernels need a GPU, so its own dequantizer and a float32 product stand in."""
    from vllm.model_executor.kernels import linear
    from vllm.model_executor.kernels.linear.nvfp4.emulation import EmulationNvFp4LinearKernel
    from vllm.model_executor.layers.quantization.modelopt import ModelOptNvFp4Config
    from vllm.model_executor.layers.quantization.utils import nvfp4_emulation_utils

    class WeightOnly(EmulationNvFp4LinearKernel):
        def apply_weights(self, layer, x, bias=None):
            stored = layer.weight, layer.weight_scale, layer.weight_global_scale
            weight = nvfp4_emulation_utils.dequantize_to_dtype(*stored, x.dtype, swizzle=False)
            return torch.nn.functional.linear(x, weight, bias)

    choose = linear.init_nvfp4_linear_kernel
    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get(choose.__name__) is choose:
            setattr(module, choose.__name__, lambda **_: WeightOnly(mock.Mock()))
    ModelOptNvFp4Config.get_supported_act_dtypes = lambda *_: [torch.float32]
    llm = engine.start(folder)
    inputs = {n: x for n, x in engine.held_tensors(llm).items() if ".input_global" in n}
    return engine.answer(llm), llm.model_config.quantization, inputs


@pytest.mark.parametrize(
    ("sample", "target"),
    [
        ("ct_w4a4_kv", "modelopt"),
        ("ct_w4a16", "modelopt"),
        ("modelopt_w4a4_kv", "compressed-tensors"),
        ("modelopt_w4a16", "compressed-tensors"),
    ],
)
def test_an_export_answers_as_its_source_does(run, tmp_path, sample, target):
    convert_checkpoint(str(OTHER_TOOLS / sample), tmp_path / "out", target)
    answer, method, _ = run(serve_by_vllm, tmp_path / "out").value
    assert method.startswith(target)
    assert_matches_its_tool(answer, OTHER_TOOLS / sample, fp8_cache=sample.endswith("_kv"))


def test_a_calibrated_export_with_its_head_and_its_kv_scales(run, tmp_path):
    original = write_tiny(tmp_path / "tiny", tie_word_embeddings=False, max_position_embeddings=64)
    folder = write_quantized(
        original,
        tmp_path / "out",
        include=["lm_head"],
        format_name="compressed-tensors",
        text=Text(write_prose(tmp_path / "text.txt", seed=0), 256),
        fp4_activations=True,
        fp8_kv_cache=True,
    )
    answer, _, held = run(serve_by_vllm, folder).value
    assert_matches_its_tool(answer, folder, fp8_cache=True)
    for layer in "lm_head", "model.layers.1.mlp.down_proj":
        stored = read(folder)[0][f"{layer}.input_global_scale"]
        assert float(held[f"{layer}.input_global_scale_inv"]) == pytest.approx(float(stored))
