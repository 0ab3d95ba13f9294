"""vLLM's options that reach past a quantized layer's method: into its loaders or its weights."""

import json
import shutil
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from nvfp4_linear.checkpoint.modelopt import ModelOpt
from nvfp4_linear.quantize import quantize
from nvfp4_linear.weight import STORED_NAMES, NVFP4Weight
from tests.integration import engine
from tests.integration.checkpoints import (
    assert_matches_model,
    dequantized_model,
    edited,
    read,
    write_original,
    write_quantized,
    write_with_unequal_scales,
)
from tests.integration.engine import FLAG
from tests.integration.test_head_and_draft import HEAD
from tests.nvfp4_linear.checkpoint.samples import OTHER_TOOLS


def test_mamba_2_with_one_group_on_two_ranks(run, tmp_path, port):
    """vLLM has no kernels to run it on a CPU, so the rows that each rank holds are compared."""
    sizes = {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 8, "n_groups": 1}
    floats = write_original(
        tmp_path / "floats", "nemotron_h", hybrid_override_pattern="M*", **sizes
    )
    folder = write_quantized(floats, tmp_path / "nvfp4")
    (layer,) = {name.partition(".weight")[0] for name in read(folder)[0] if "in_proj" in name}
    whole = NVFP4Weight.from_stored(*(read(folder)[0][f"{layer}.{n}"] for n in STORED_NAMES))
    gate, x, group, steps = whole.dequantize().split([64, 64, 16, 4])
    for source in folder, floats:
        ranks = (engine.as_rank(rank, 2, port) | FLAG for rank in (0, 1))
        outcomes = run.together(*(partial(load_in_proj, source, **rank) for rank in ranks))
        for rank, outcome in enumerate(outcomes):
            own = [rows.chunk(2)[rank] for rows in (gate, x, steps)]
            assert torch.equal(outcome.value, torch.cat([*own[:2], group, own[2]]))


def load_in_proj(folder, **options):
    times = SimpleNamespace(language_model=0, encoder=0)
    with mock.patch(
        "vllm.v1.worker.cpu_worker.CPUWorker.compile_or_warm_up_model", lambda _: times
    ):
        llm = engine.start(folder, tensor_parallel_size=2, **options)
    return engine.model_of(llm).model.layers[0].mixer.in_proj(torch.eye(64))[0].T


def save_state(folder, target, **options):
    """As vLLM's example does. Gives the answer before saving."""
    llm = engine.start(folder, **options)
    llm.llm_engine.engine_core.save_sharded_state(str(target), max_size=50_000)
    return engine.answer(llm)


@pytest.mark.parametrize("case", ["unequal scales", "experts at load, on two ranks"])
def test_a_sharded_state_loads_again(run, original, quantized, tmp_path, port, case):
    if case == "unequal scales":
        folder = write_with_unequal_scales(quantized("qwen3"), tmp_path / "source")
        ranks = [HEAD]
    else:
        folder = original("qwen3_moe")
        ranks = [engine.as_rank(n, 2, port) | FLAG | {"tensor_parallel_size": 2} for n in (0, 1)]
    (saved := tmp_path / "saved").mkdir()
    shutil.copy(folder / "config.json", saved)
    (saved / "model.safetensors.index.json").write_text('{"weight_map": {"a": "left.safetensors"}}')
    before = run.together(*(partial(save_state, folder, saved, **rank) for rank in ranks))
    loads = [partial(engine.ask, saved, load_format="sharded_state", **rank) for rank in ranks]
    for first, second in zip(before, run.together(*loads), strict=True):
        torch.testing.assert_close(second.value, first.value, atol=0, rtol=0)

    if len(ranks) == 1:  # a state that holds a backend's layout
        for file in saved.glob("*.safetensors"):
            save_file({n: t for n, t in load_file(file).items() if "nvfp4_tl" not in n}, file)
        assert "nvfp4_tl_as_loaded" in run(loads[0]).refusal


def ask_with_cached_weights(folder, settings):
    """A first load stands in for the daemon, which needs a GPU to share memory on."""
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader
    from vllm.model_executor.model_loader.utils import build_model_from_processed_weights
    from vllm.model_executor.model_loader.weight_cache.utils import collect_tensors

    load = BaseModelLoader.load_model

    def load_twice(loader, vllm_config, model_config):
        tensors, kinds, aliases = collect_tensors(load(loader, vllm_config, model_config))
        manifest = {"tensors": {name: {"is_param": kinds[name] == "param"} for name in tensors}}
        vllm_config.compilation_config.static_forward_context.clear()
        vllm_config.compilation_config.static_all_moe_layers.clear()
        vllm_config.quant_config.settings = replace(vllm_config.quant_config.settings, **settings)
        state = tensors, manifest, aliases, {}, vllm_config.load_config
        with mock.patch("torch.accelerator.current_device_index", int):
            return build_model_from_processed_weights(vllm_config, model_config, "", *state)

    with mock.patch.object(BaseModelLoader, "load_model", load_twice):
        return engine.ask(folder, **FLAG)


def test_weights_from_the_ipc_cache_are_used_only_in_the_same_layout(run, original, quantized):
    answer = run(ask_with_cached_weights, original("qwen3_moe"), {}).value
    assert_matches_model(answer, dequantized_model(quantized("qwen3_moe")))
    refusal = run(ask_with_cached_weights, quantized("qwen3"), {"activations": "fp8"}).refusal
    assert "the daemon holds model.layers.0.self_attn.qkv_proj in another layout" in refusal


def ask_from_a_store(folder, small_files):
    """The store is a folder, which the streamer reads as it does a bucket."""
    from vllm.config import ModelConfig

    def pull(config, *_):
        config.model_weights = str(folder)

    with (
        mock.patch.object(ModelConfig, "maybe_pull_model_tokenizer_for_runai", pull),
        mock.patch("nvfp4_tl.vllm.headers.is_runai_obj_uri", str(folder).__eq__),
    ):
        return engine.ask(small_files, load_format="runai_streamer")


def test_headers_are_read_from_an_object_store(run, original, tmp_path):
    """Only they show that this layer is in floats."""
    pytest.importorskip("runai_model_streamer", reason="needs vllm[runai]")
    folder = write_quantized(original("qwen3"), tmp_path / "store", ["layers.0.mlp"])
    with edited(folder, folder) as (_, config):
        config["quantization_config"]["ignore"] = []
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_matches_model(run(ask_from_a_store, folder, tmp_path).value, dequantized_model(folder))


def head_under(option, folder, **options):
    """The head's weight, once vLLM has used it as the option does."""
    from vllm.config import VllmConfig
    from vllm.model_executor.layers.quantization.online import lm_head

    if option == "head_dtype":
        llm = engine.start(folder, hf_overrides={"head_dtype": "float32"}, **options)
        assert engine.answer(llm)[1].isfinite().all()
        return engine.model_of(llm).lm_head.weight.data

    # The runner for CPUs cannot speculate, and vLLM has no kernels there for the draft's copy.
    from nvfp4_tl.vllm import config

    choose, draft = config._option_that_reads_the_head, SimpleNamespace(**{option: "fp8"})
    speculating = mock.Mock(VllmConfig, speculative_config=draft)
    with mock.patch.object(config, choose.__name__, lambda _: choose(speculating)):
        head = engine.model_of(engine.start(folder, **options)).lm_head
    with mock.patch.multiple(lm_head, ParallelLMHead=mock.DEFAULT, _LM_HEAD_METHODS=mock.DEFAULT):
        return lm_head._quantize_copy(head, "fp8").weight.data


@pytest.mark.parametrize("option", ["head_dtype", "draft_lm_head_quantization"])
def test_a_stored_head_is_dequantized_for_an_option_that_needs_floats(run, tmp_path, option):
    with edited(OTHER_TOOLS / "modelopt_w4a16", tmp_path) as (tensors, config):
        head = quantize(tensors["lm_head.weight"])
        tensors |= {f"lm_head.{kind}": x for kind, x in ModelOpt.stored_weight(head).items()}
        config["quantization_config"]["ignore"] = []
    (tmp_path / "hf_quant_config.json").unlink()
    held = run(head_under, option, tmp_path, dtype="bfloat16", **FLAG).value
    assert torch.equal(held[: head.out_features], head.dequantize().bfloat16())


def test_a_16_bit_head_then_stays_so_with_a_warning(run, quantized):
    outcome = run(head_under, "head_dtype", quantized("qwen3"), dtype="bfloat16", **HEAD)
    assert torch.equal(outcome.value, read(quantized("qwen3"))[0]["lm_head.weight"])
    assert "head_dtype needs the head in floats, so quantize_lm_head has no effect" in outcome.log
