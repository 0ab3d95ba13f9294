"""The compiler pass, in a real engine: what should be fused is, and the answer stays right."""

from collections import Counter
from functools import partial
from unittest import mock

import pytest
import torch

from nvfp4_linear.backends.reference import ReferenceBackend
from nvfp4_linear.fusion import Step
from tests.integration import engine
from tests.integration.adapters import write_adapter
from tests.integration.checkpoints import assert_matches_model, dequantized_model

ADD, NORMALIZE, ACTIVATE = Step.ADD, Step.NORMALIZE, Step.ACTIVATE
# Of two layers. The first norm has no linear before it, and the last has none after it.
DENSE = {ADD: 3, NORMALIZE | ACTIVATE: 2, NORMALIZE: 1}


def compile_as_on_a_gpu():
    """vLLM's CPU platform would leave out its own compiler passes, and LoRA would turn all off."""
    from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
    from vllm.config import CompilationMode
    from vllm.platforms import current_platform

    platform, update = type(current_platform), current_platform.check_and_update_config

    def keep_passes(config):
        update(config)
        config.compilation_config.mode = CompilationMode.VLLM_COMPILE
        config.compilation_config.ir_enable_torch_wrap = True
        config.compilation_config.compile_sizes = []

    engine.compile_without_cpp()
    platform.check_and_update_config = staticmethod(keep_passes)
    FixFunctionalizationPass.__call__ = lambda *_: None  # it looks up vLLM's CUDA ops


def hide_adapters_from_the_compiler():
    """As on a GPU, where they are custom ops. The CPU's code would be traced for one batch size."""
    from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU

    add, wrappers = PunicaWrapperCPU.add_lora_linear, []
    update = PunicaWrapperCPU.update_metadata
    schema = "(Tensor(a!) y, Tensor x, Tensor[] a, Tensor[] b, float scale, int[] slices) -> ()"
    op = torch.library.custom_op("tests::add_lora", mutates_args=["y"], schema=schema)(
        lambda y, *rest: add(wrappers[-1], y, *rest)
    )
    PunicaWrapperCPU.update_metadata = lambda *args: wrappers.append(args[0]) or update(*args)
    PunicaWrapperCPU.add_lora_linear = lambda _, *arguments: op(*arguments)


def ask_and_count(folder, settings=None, adapter=None, **options):
    """The answer, and how often each fusion ran in a step."""
    compile_as_on_a_gpu()
    options |= {"enforce_eager": False, "additional_config": {"nvfp4_tl": settings or {}}}
    if adapter:
        hide_adapters_from_the_compiler()
        llm, requests = engine.start_with_adapters(folder, [adapter], **options)
    else:
        llm, requests = engine.start(folder, **options), [None]
    counts, fused_linear = Counter(), ReferenceBackend.fused_linear

    def counting(self, *arguments):
        counts[arguments[-1].steps] += 1
        return fused_linear(self, *arguments)

    with mock.patch.object(ReferenceBackend, "fused_linear", counting):
        (answer,) = engine.answers(llm, requests)
    return answer, {steps: count // engine.NEW_TOKENS for steps, count in counts.items() if steps}


def assert_fuses(outcome, expected, model):
    answer, counts = outcome.value
    assert counts == expected
    assert_matches_model(answer, model)
    assert outcome.log.count("nvfp4_tl fuses") == bool(expected)


@pytest.mark.parametrize(
    "family, expected",
    [
        ("qwen3", DENSE),
        ("llama", DENSE),  # through the Transformers backend
        ("gemma3_text", {ACTIVATE: 2}),  # a norm of its own follows each block
        # One layer is dense, and the other has a shared expert.
        ("deepseek_v3", {ADD: 2, NORMALIZE | ACTIVATE: 1, NORMALIZE: 1, ACTIVATE: 1}),
    ],
)
def test_a_family(run, quantized, family, expected):
    folder = quantized(family)
    assert_fuses(run(ask_and_count, folder), expected, dequantized_model(folder))


def test_fusion_can_be_turned_off(run, quantized):
    folder = quantized("qwen3")
    assert_fuses(run(ask_and_count, folder, {"fuse": False}), {}, dequantized_model(folder))


def test_nothing_is_fused_across_an_all_reduce(run, quantized, port):
    folder = quantized("qwen3")
    ranks = (engine.as_rank(rank, 2, port) | {"tensor_parallel_size": 2} for rank in (0, 1))
    for outcome in run.together(*(partial(ask_and_count, folder, **rank) for rank in ranks)):
        assert_fuses(outcome, {ACTIVATE: 2}, dequantized_model(folder))


def test_nothing_is_fused_across_an_adapter(run, quantized, tmp_path):
    folder = quantized("qwen3")
    case = write_adapter(folder, tmp_path / "adapter", ["o_proj"])
    outcome = run(ask_and_count, folder, adapter=case.adapter, lora_target_modules=["o_proj"])
    assert_fuses(outcome, {ACTIVATE: 2, ADD: 1, NORMALIZE: 1}, case.model)
