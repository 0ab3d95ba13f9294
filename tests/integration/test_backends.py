"""What the plugin owes a backend with a layout of its own, as GPU backends have."""

import re
import shutil
from functools import partial
from unittest import mock

import pytest
import torch

from nvfp4_linear.backends import BACKENDS, Prepared
from nvfp4_linear.backends.reference import ReferenceBackend
from nvfp4_linear.backends.selfcheck import Trial
from nvfp4_linear.format import padded_columns
from nvfp4_linear.weight import STORED_NAMES, NVFP4Weight
from tests.integration import engine
from tests.integration.checkpoints import (
    assert_matches_model,
    assert_matches_transformers,
    dequantized_model,
    write_with_unequal_scales,
)
from tests.integration.engine import FLAG


class PackedBackend(ReferenceBackend):
    """Holds codes and scales in one flat int32 tensor, with 8 more bytes, and notes its calls."""

    name = "packed"

    def __init__(self):
        self.events = []

    def prepare(self, weight):
        packed = torch.cat([weight.codes, weight.scales], dim=1).view(torch.int32).flatten()
        return Prepared(packed, weight.scales.new_zeros(8), weight.global_scale)

    def restore(self, prepared, out_features, in_features):
        rows = prepared.weight.view(torch.uint8).view(out_features, -1)
        codes, scales = rows.tensor_split([padded_columns(in_features) // 2], dim=1)
        return NVFP4Weight(codes, scales, prepared.weight_scale_2, in_features)

    def linear(self, x, prepared, bias, out_features, batch_invariant, activations):
        self.events.append(("linear", batch_invariant))
        return super().linear(x, prepared, bias, out_features, batch_invariant, activations)

    def warm_up(self, device, dtype, activations):
        self.events.append(("warm_up", device.type, dtype))


def put_packed_backend_first():
    backend, others = PackedBackend(), BACKENDS.copy()
    BACKENDS.clear()
    BACKENDS.update({backend.name: backend, **others})
    return backend


def serve_with_packed_backend(folder, **options):
    backend = put_packed_backend_first()
    llm = engine.start(folder, **FLAG, **options)
    answer = engine.answer(llm)
    held = {
        name: tensor.untyped_storage().nbytes()
        for name, tensor in engine.model_of(llm).model.layers[0].mlp.down_proj.named_parameters()
    }
    return answer, held, list(dict.fromkeys(backend.events))


@pytest.mark.parametrize("is_quantized", [True, False])
def test_a_layer_holds_only_the_backends_tensors_and_warms_it_up_first(
    run, original, quantized, is_quantized
):
    folder = (quantized if is_quantized else original)("qwen3")
    answer, held, events = run(serve_with_packed_backend, folder).value
    assert_matches_transformers(answer, quantized("qwen3"))
    assert held == {"weight": 128 * 192 * 9 // 16, "weight_scale": 8, "weight_scale_2": 4}
    assert events == [("warm_up", "cpu", torch.float32), ("linear", False)]


def serve_with_a_wrong_kernel(folder, **options):
    def warm_up(device, dtype, activations):
        trial = Trial.of((3, 16, 64), device, dtype, activations)
        trial.judge("packed_gemm", trial.expected.flip(1))

    put_packed_backend_first().warm_up = warm_up
    return engine.answer(engine.start(folder, **FLAG, **options))


def test_serving_goes_on_after_a_failed_self_check_unless_the_backend_was_named(run, quantized):
    outcome = run(serve_with_a_wrong_kernel, quantized("qwen3"))
    assert_matches_transformers(outcome.value, quantized("qwen3"))
    [line] = [line for line in outcome.log.splitlines() if "failed its self-check" in line]
    assert "WARNING" in line and "uses the reference backend" in line

    named = {"additional_config": {"nvfp4_tl": {"backend": "packed"}}}
    refusal = run(serve_with_a_wrong_kernel, quantized("qwen3"), **named).refusal
    assert "backend='packed' cannot run: The kernel packed_gemm failed its self-check" in refusal


def serve_a_mixture_with_packed_backend(folder):
    put_packed_backend_first()
    llm = engine.start(folder)
    llm.collective_rpc("reload_weights")
    experts = engine.model_of(llm).model.layers[0].mlp.experts.routed_experts
    held = {name: p.untyped_storage().nbytes() for name, p in experts.named_parameters()}
    return engine.answer(llm), {name: size for name, size in held.items() if size}


def test_experts_hold_only_the_backends_tensors_also_after_a_reload(run, quantized):
    answer, held = run(serve_a_mixture_with_packed_backend, quantized("qwen3_moe")).value
    assert_matches_model(answer, dequantized_model(quantized("qwen3_moe")))
    sizes = {"w13": (5 * 192, 128), "w2": (5 * 72, 128)}  # rows, and padded columns
    assert held == {
        f"{projection}_{kind}": size
        for projection, (rows, columns) in sizes.items()
        for kind, size in zip(
            STORED_NAMES, [rows * columns * 9 // 16, 5 * 8, rows * 4], strict=True
        )
    }


def serve_batch_invariant(folder):
    """Only the plugin sees the mode: vLLM's own batch-invariant ops need a GPU."""
    with mock.patch("nvfp4_tl.vllm.linear.envs", VLLM_BATCH_INVARIANT=True):
        return serve_with_packed_backend(folder)


def test_batch_invariant_mode_reaches_the_backend(run, quantized):
    *_, events = run(serve_batch_invariant, quantized("qwen3")).value
    assert events[1:] == [("linear", True)]


def test_a_named_backend_is_used(run, quantized):
    settings = {"nvfp4_tl": {"backend": "reference", "activations": "a16"}}
    outcome = run(serve_with_packed_backend, quantized("qwen3"), additional_config=settings)
    answer, _, events = outcome.value
    assert_matches_transformers(answer, quantized("qwen3"))
    assert events == []
    assert "asked for by name" in outcome.log


def compiled(serve, folder):
    engine.compile_without_cpp()
    return serve(folder, enforce_eager=False)


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs g++ on a CPU")
def test_compiled_graphs_are_right_and_are_cached_by_backend_and_layout(run, quantized, tmp_path):
    """vLLM's own config is the same in all four runs."""
    shutil.copytree(quantized("qwen3"), tmp_path, dirs_exist_ok=True)

    def cache_key(serve):
        outcome = run(compiled, serve, tmp_path)
        assert_matches_transformers(outcome.value[0], tmp_path)
        (key,) = set(re.findall(r"torch_aot_compile/(\w+)", outcome.log))
        return key

    reference = cache_key(partial(engine.serve, **FLAG))
    assert cache_key(partial(engine.serve, **FLAG)) == reference
    packed = cache_key(serve_with_packed_backend)
    write_with_unequal_scales(quantized("qwen3"), tmp_path)
    scales_by_row = cache_key(serve_with_packed_backend)
    assert len({reference, packed, scales_by_row}) == 3
