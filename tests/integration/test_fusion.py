"""The compiler pass, in a real engine: what should be fused is, and the answer stays right."""

from collections import Counter
from unittest import mock

import pytest

from nvfp4_linear.backends.reference import ReferenceBackend
from nvfp4_linear.fusion import Step
from tests.integration import engine
from tests.integration.checkpoints import (
    assert_matches_transformers,
)

ADD, NORMALIZE, ACTIVATE, ADD_NORM = Step.ADD, Step.NORMALIZE, Step.ACTIVATE, Step.ADD_NORM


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

    platform.check_and_update_config = staticmethod(keep_passes)
    FixFunctionalizationPass.__call__ = lambda *_: None  # it looks up vLLM's CUDA ops


def ask_and_count(folder, settings=None, **options):
    """The answer, and how often each fusion ran in a step."""
    compile_as_on_a_gpu()
    options |= {"enforce_eager": False, "additional_config": {"nvfp4_tl": settings or {}}}
    llm = engine.start(folder, **options)
    counts, fused_linear = Counter(), ReferenceBackend.fused_linear

    def counting(self, *arguments):
        counts[arguments[-1].steps] += 1
        return fused_linear(self, *arguments)

    with mock.patch.object(ReferenceBackend, "fused_linear", counting):
        answer = engine.answer(llm)
    return answer, {steps: count // engine.NEW_TOKENS for steps, count in counts.items() if steps}


@pytest.mark.parametrize(
    "model, expected",
    [
        ("qwen3", {ADD: 3, NORMALIZE | ACTIVATE: 2, NORMALIZE: 1}),
    ],
)
def test_what_is_fused(run, quantized, model, expected):
    outcome = run(ask_and_count, quantized(model))
    answer, counts = outcome.value
    assert counts == expected
    assert_matches_transformers(answer, quantized(model))
    assert outcome.log.count("nvfp4_tl fuses") == 1
