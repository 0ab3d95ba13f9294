"""Some cells of docs/models.md are true. With NVFP4_TL_EVERY_MODEL=1, all of them are tried."""

import os

import pytest

from tests.integration.sweep import FAILS, STAGES, Trial, published

SAMPLE = {
    "Blip2ForConditionalGeneration": ["eval"],  # insists on an image
    "Cosmos3EdgeForConditionalGeneration": ["vllm"],  # only its text model's names lack `model.`
    "Gemma3nForCausalLM": ["vllm"],  # side streams that are spared
    "GraniteMoeHybridForCausalLM": STAGES,  # Mamba-2 with experts
    "HrmTextForCausalLM": ["gptq"],  # runs as one block
    "KimiLinearForCausalLM": ["vllm"],  # attention that vLLM fuses with a recurrence's decay
    "LagunaForCausalLM": ["vllm"],  # a router's bias that is stored among the experts
    "Llama4ForCausalLM": ["eval", "gptq"],
    "MllamaForCausalLM": ["gptq"],  # blocks that a text skips
    "Molmo2ForConditionalGeneration": ["gptq"],  # a QKV that transformers splits unequally
    "Qwen3OmniMoeThinkerForConditionalGeneration": ["transformers"],  # initialises its experts
    "Zamba2ForCausalLM": ["vllm"],  # blocks that vLLM misnumbers
    "ZayaForCausalLM": ["vllm"],  # a loader that takes only stacks of experts
}
ROWS = published()
TRIED = dict.fromkeys(ROWS, STAGES) if os.getenv("NVFP4_TL_EVERY_MODEL") else SAMPLE


@pytest.mark.parametrize("architecture", TRIED)
def test_an_architecture_does_what_the_table_says(run, tmp_path, architecture):
    trial = Trial(architecture, tmp_path, run)
    for stage in TRIED[architecture]:
        cell, reason = trial.verdict(stage)
        assert cell == ROWS[architecture][STAGES.index(stage)] != FAILS, f"{stage}: {reason}"
