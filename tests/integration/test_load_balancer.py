"""vLLM's load balancer moves our experts between two ranks.

Its CPU runner does not drive the balancer, so the test does, as the GPU runner would.
"""

from functools import partial
from unittest import mock

import torch

from tests.integration import engine
from tests.integration.checkpoints import assert_matches_model, dequantized_model, write_quantized
from tests.integration.engine import FLAG
from tests.integration.test_parallel import EXPERT

# "torch_nccl" is torch.distributed on the ranks' own group, which here is Gloo.
SETTINGS = {"use_async": False, "communicator": "torch_nccl", "num_redundant_experts": 2}
BALANCED = EXPERT | FLAG | {"enable_eplb": True, "eplb_config": SETTINGS}


def serve_before_and_after_balancing(folder, **options):
    from vllm.distributed.eplb.eplb_state import EplbState
    from vllm.v1.worker.cpu_worker import CPUWorker

    load_model, states = CPUWorker.load_model, []

    def load_and_register(worker, **kwargs):
        load_model(worker, **kwargs)
        states.append(EplbState(worker.parallel_config, torch.device("cpu")))
        states[0].add_model(worker.get_model(), worker.model_config)

    with mock.patch.object(CPUWorker, "load_model", load_and_register):
        llm = engine.start(folder, **options)
    [balancer] = states
    [state] = balancer.model_states.values()
    before = engine.answer(llm), state.physical_to_logical_map.clone()
    state.expert_load_window[0] = state.expert_load_pass
    timer = mock.Mock(**{"return_value.elapsed_time.return_value": 0})
    with mock.patch("torch.Event", timer), torch.inference_mode():
        balancer.rearrange()
    return before, (engine.answer(llm), state.physical_to_logical_map)


def allowing_the_balancer(function, folder, **options):
    check = "vllm.config.VllmConfig._get_standalone_cpu_model_runner_unsupported_features"
    with mock.patch(check, return_value=[]):
        return function(folder, **options)


def on_two_ranks(run, port, function, folder):
    ranks = (engine.as_rank(rank, 2, port) | BALANCED for rank in (0, 1))
    call = partial(allowing_the_balancer, function, folder)
    return run.together(*(partial(call, **options) for options in ranks))


def test_experts_with_replicas_move_between_ranks(run, port, quantized):
    folder = quantized("deepseek_v3")
    for outcome in on_two_ranks(run, port, serve_before_and_after_balancing, folder):
        (before, first_places), (after, places) = outcome.value
        assert_matches_model(before, dequantized_model(folder))
        assert_matches_model(after, dequantized_model(folder))
        assert first_places.tolist() == [[*range(8), 0, 1]]
        assert set(places[0, :5].tolist()) - set(range(5)), "no expert came to the first rank"


def test_layers_of_two_precisions_are_refused(run, port, original, tmp_path):
    folder = write_quantized(original("mixtral"), tmp_path / "nvfp4", ["layers.1.*.experts"])
    for outcome in on_two_ranks(run, port, engine.load, folder):
        assert "layers.0.block_sparse_moe.experts is NVFP4 W4A16 and " in outcome.refusal
        assert "--enable-eplb needs all layers' experts alike" in outcome.refusal


def test_replicas_of_fused_experts_are_refused(run, port, original):
    for outcome in on_two_ranks(run, port, engine.load, original("llama4_text")):
        assert "experts is stored in 3-D tensors" in outcome.refusal
        assert "num_redundant_experts" in outcome.refusal
