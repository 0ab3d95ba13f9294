"""LoRA adapters that change routed experts, against transformers on the dequantized weights."""

from functools import partial
from itertools import pairwise

import pytest
import torch

from tests.integration import engine
from tests.integration.adapters import Adapted, unadapted, write_adapter
from tests.integration.checkpoints import assert_matches_model, dequantized_model, edited
from tests.integration.engine import FLAG
from tests.integration.test_parallel import DATA, TENSOR
from weight_tools.rewrite.from_nvfp4 import convert_checkpoint


def serve(folder, cases, **options):
    """A call that asks for each case in one batch."""
    adapters = [case.adapter for case in cases]
    return partial(engine.serve_with_adapters, folder, adapters, **FLAG, **options)


def assert_all_match(answers, cases):
    for answer, case in zip(answers, cases, strict=True):
        assert_matches_model(answer, case.model)
    for (_, logprobs), (_, others) in pairwise(answers):
        assert (logprobs - others).abs().max() > 0.1  # so an adapter that did nothing would show


def serve_a_batch_and_the_base_alone(folder, adapters, reloaded):
    """The base answers again without vLLM's LoRA method, as a draft's layers would."""
    llm, requests = engine.start_with_adapters(folder, adapters, **FLAG)
    llm.collective_rpc("reload_weights", kwargs={"weights_path": str(reloaded)})
    batch, alone = engine.answers(llm, requests), engine.answer(llm)
    for module in engine.model_of(llm).modules():
        if hasattr(module, "nvfp4_loader"):
            module.quant_method = module._modules.pop("quant_method").old_quant_method
    return batch, [alone, engine.answer(llm)]


def test_two_adapters_share_a_batch_with_the_base_after_a_reload(run, quantized, tmp_path):
    """In compressed-tensors' format, whose names vLLM's LoRA does not look for."""
    folder = tmp_path / "converted"
    convert_checkpoint(str(quantized("mixtral")), folder, "compressed-tensors")
    with edited(folder, tmp_path / "stale") as (tensors, _):
        tensors["model.layers.0.block_sparse_moe.experts.1.w2.weight_packed"].zero_()
    first = write_adapter(folder, tmp_path / "first")
    second = write_adapter(folder, tmp_path / "second", ["layers.1."], seed=1)  # and attention
    cases = [first, unadapted(folder), second]
    adapters = [case.adapter for case in cases]
    outcome = run(serve_a_batch_and_the_base_alone, tmp_path / "stale", adapters, folder)
    batch, alone = outcome.value
    assert_all_match(batch, cases)
    for answer in alone:
        assert_matches_model(answer, cases[1].model)


@pytest.mark.parametrize("family", ["qwen2_moe", "llama4_text", "nemotron_h"])
def test_a_family(run, quantized, tmp_path, family):
    cases = [write_adapter(quantized(family), tmp_path / "adapter"), unadapted(quantized(family))]
    assert_all_match(run(serve(quantized(family), cases)).value, cases)


def test_pefts_adapter_for_fused_experts_that_are_quantized_at_load(
    run, original, quantized, tmp_path
):
    """gpt-oss has biases, and its adapters' gates and ups alternate."""
    peft = pytest.importorskip("peft")
    fused = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    config = peft.LoraConfig(
        r=4, target_modules=["q_proj"], target_parameters=fused, init_lora_weights=False
    )
    torch.manual_seed(0)
    model = peft.get_peft_model(dequantized_model(quantized("gpt_oss")), config)
    model.save_pretrained(tmp_path, save_embedding_layers=False)  # or PEFT asks the hub
    cases = [Adapted(tmp_path, model), unadapted(quantized("gpt_oss"))]
    assert_all_match(run(serve(original("gpt_oss"), cases)).value, cases)


def test_tensor_parallel_ranks_that_shard_the_adapter(run, quantized, tmp_path, port):
    folder = quantized("qwen3_moe")
    cases = [write_adapter(folder, tmp_path / "adapter"), unadapted(folder)]
    options = TENSOR | {"fully_sharded_loras": True}
    ranks = (serve(folder, cases, **engine.as_rank(rank, 2, port), **options) for rank in (0, 1))
    for outcome in run.together(*ranks):
        assert_all_match(outcome.value, cases)


def serve_as_data_rank(folder, adapter, rank, port):
    options = DATA | engine.as_rank(rank, 2, port)
    llm, [request] = engine.start_with_adapters(folder, [adapter], **options)
    llm.llm_engine.add_lora(request)  # as --lora-modules does
    return engine.answers(llm, [request if rank == 0 else None])[0]


def test_a_ranks_experts_adapt_the_tokens_of_another(run, quantized, tmp_path, port):
    folder = quantized("mixtral")
    cases = [write_adapter(folder, tmp_path / "adapter"), unadapted(folder)]
    ranks = (partial(serve_as_data_rank, folder, cases[0].adapter, rank, port) for rank in (0, 1))
    outcomes = run.together(*ranks)
    assert_all_match([outcome.value for outcome in outcomes], cases)
    assert "let --max-loras hold them all" in outcomes[0].log
