"""Mixtures of experts on two ranks, which are real processes on the CPU."""

import os
from functools import partial
from unittest import mock

import pytest
import torch

from tests.integration import engine
from tests.integration.checkpoints import assert_matches_model, dequantized_model, edited
from tests.integration.engine import FLAG

TENSOR = {"tensor_parallel_size": 2}
EXPERT = TENSOR | {"enable_expert_parallel": True}
DATA = {"data_parallel_size": 2, "enable_expert_parallel": True}


@pytest.fixture
def on_two_ranks(run, port):
    def serve(folder, options):
        ranks = (engine.as_rank(rank, 2, port) | FLAG | options for rank in (0, 1))
        return run.together(*(partial(engine.serve, folder, **rank) for rank in ranks))

    return serve


def down_codes(held):
    return {name: codes for name, codes in held.items() if name.endswith(".w2_weight")}


def test_tensor_parallel_ranks_split_a_scale_word_and_quantize_as_one_does(
    on_two_ranks, original, quantized
):
    """They also share the one KV head."""
    expected, held = dequantized_model(quantized("qwen3_moe")), []
    for folder in quantized("qwen3_moe"), original("qwen3_moe"):
        results = [outcome.value for outcome in on_two_ranks(folder, TENSOR)]
        for answer, tensors in results:
            assert_matches_model(answer, expected)
            assert {codes.shape for codes in down_codes(tensors).values()} == {(5, 72, 32)}
        held.append([tensors for _, tensors in results])
    torch.testing.assert_close(*held, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("family", "is_quantized", "options", "experts_by_layer"),
    [
        pytest.param("gpt_oss", True, TENSOR, [[4, 4], [4, 4]], id="tensor, with biases"),
        pytest.param("deepseek_v3", True, TENSOR, [[8], [8]], id="tensor, with latent attention"),
        pytest.param("qwen3_moe", True, EXPERT, [[3, 3], [2, 2]], id="expert, uneven"),
        pytest.param("llama4_text", False, EXPERT, [[2, 2], [2, 2]], id="expert, fused, at load"),
        pytest.param("qwen3_moe", True, DATA, [[3, 3], [2, 2]], id="data and expert"),
    ],
)
def test_two_ranks(
    on_two_ranks, original, quantized, family, is_quantized, options, experts_by_layer
):
    outcomes = on_two_ranks((quantized if is_quantized else original)(family), options)
    for outcome, counts in zip(outcomes, experts_by_layer, strict=True):
        answer, held = outcome.value
        assert_matches_model(answer, dequantized_model(quantized(family)))
        assert [len(codes) for codes in down_codes(held).values()] == counts


def serve_through_an_exchange(folder, is_batched, **options):
    """vLLM keeps its batched exchange in plain PyTorch for XPUs. DeepEP's has the same format."""
    from vllm.model_executor.layers.fused_moe import all2all_utils

    with mock.patch.object(all2all_utils, "current_platform", is_xpu=lambda: is_batched):
        llm = engine.start(folder, all2all_backend="alltoall_batched", **options)
    layers = (x for x in engine.model_of(llm).modules() if hasattr(x, "nvfp4_mixture"))
    return engine.answer(llm), type(next(layers).quant_method.moe_kernel.fused_experts).__name__


@pytest.mark.parametrize(
    ("family", "kernel"), [("deepseek_v3", "BatchedExperts"), ("llama4_text", "ModularExperts")]
)
def test_another_all_to_all_backend(run, port, quantized, family, kernel):
    serve = partial(serve_through_an_exchange, quantized(family), kernel == "BatchedExperts")
    ranks = (partial(serve, **engine.as_rank(rank, 2, port), **DATA) for rank in (0, 1))
    for outcome in run.together(*ranks):
        assert outcome.value[1] == kernel
        assert_matches_model(outcome.value[0], dequantized_model(quantized(family)))


def layers_with_experts(model):
    return list(down_codes(model.state_dict()))


def serve_as_a_pipeline(folder):
    """vLLM starts the two stages itself. Forked, they need not import it again."""
    fork = {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}
    with mock.patch("vllm.utils.system_utils._maybe_force_spawn", partial(os.environ.update, fork)):
        llm = engine.start(folder, pipeline_parallel_size=2, distributed_executor_backend="mp")
    try:
        return engine.answer(llm), llm.apply_model(layers_with_experts)
    finally:
        llm.llm_engine.engine_core.shutdown()


def test_two_pipeline_stages(run, quantized):
    answer, stages = run(serve_as_a_pipeline, quantized("qwen3_moe")).value
    assert_matches_model(answer, dequantized_model(quantized("qwen3_moe")))
    assert stages == [[f"model.layers.{n}.mlp.experts.routed_experts.w2_weight"] for n in (0, 1)]


def test_a_shard_that_cuts_a_block_is_refused(on_two_ranks, quantized, tmp_path):
    with edited(quantized("qwen3_moe"), tmp_path) as (_, config):
        config["moe_intermediate_size"] = 80
    for outcome in on_two_ranks(tmp_path, TENSOR):
        assert "mlp.experts: 80 columns over 2 ranks leave 40 on each" in outcome.refusal
        assert "--tensor-parallel-size can be 1, 5." in outcome.refusal
