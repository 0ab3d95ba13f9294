"""Time a whole model in vLLM, on its own kernels and on ours.

Only config.json is needed: the weights are random, which changes no kernel's work. Each engine
runs alone, in a process of its own, with vLLM's defaults for compiling and CUDA graphs.
"""

import json
import os
import random
import statistics
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from nvfp4_linear.checkpoint.config import QUANT_METHOD
from nvfp4_linear.checkpoint.files import CONFIG
from nvfp4_linear.errors import NVFP4Error
from weight_tools import package_version
from weight_tools.gpu.isolation import isolated

STOCK, FP8 = "vLLM NVFP4", "vLLM FP8"
_PATIENCE = 1800  # seconds for one engine
_REPEATS = 3
_ROUTERS = ("mlp.gate", "router", "moe.gate")


class Load(NamedTuple):
    requests: int
    prompt_tokens: int
    new_tokens: int

    def __str__(self) -> str:
        return "prefill" if self.new_tokens == 1 else f"{self.requests} req"

    @property
    def counted_tokens(self) -> int:
        return self.requests * (self.prompt_tokens if self.new_tokens == 1 else self.new_tokens)


LOADS = (Load(1, 16, 256), Load(16, 16, 256), Load(128, 16, 128), Load(16, 2000, 1))


def compare(
    config: dict[str, Any], settings: Sequence[Mapping[str, Any]]
) -> Iterator[tuple[str, dict[str, float] | str]]:
    """Each engine's name, and its tokens a second by load or why it has none."""
    if package_version("vllm") is None:
        raise NVFP4Error(
            "Timing a whole model needs vLLM. Install this package with its `vllm` extra."
        )
    config = {key: value for key, value in config.items() if key != "quantization_config"}
    ours = {" ".join([QUANT_METHOD, *(f"{k}={v}" for k, v in s.items())]): s for s in settings}
    for name, own in {STOCK: None, FP8: None, **ours}.items():
        outcome = isolated(serve, config, name, own, seconds=_PATIENCE)
        yield name, outcome.failure or outcome.value


def serve(
    config: dict[str, Any],
    name: str,
    settings: Mapping[str, Any] | None,
    loads: Sequence[Load] = LOADS,
    **options: Any,
) -> dict[str, float]:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that the weights can be reached
    from vllm import LLM

    spared = {"ignore": ["lm_head", *(f"*{router}" for router in _ROUTERS)]}
    if name == FP8:
        options["quantization"] = "fp8_per_channel"
    elif name == STOCK:
        modelopt = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}
        config = config | {"quantization_config": modelopt | spared}
    else:
        config = config | {
            "quantization_config": {"quant_method": QUANT_METHOD, "format_version": 1}
        }
        options["additional_config"] = {QUANT_METHOD: settings}
    requests = sorted({load.requests for load in loads})
    defaults = {
        "load_format": "dummy",
        "dtype": "bfloat16",
        "skip_tokenizer_init": True,
        "enable_prefix_caching": False,
        "max_model_len": max(load.prompt_tokens + load.new_tokens for load in loads),
        "max_num_seqs": requests[-1],
        "compilation_config": {"cudagraph_capture_sizes": requests},
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, CONFIG).write_text(json.dumps(config))
        llm = LLM(folder, **defaults | options)
        llm.apply_model(_spread_routing)
        return {str(load): _tokens_a_second(llm, load) for load in loads}


def _spread_routing(model: Any) -> None:
    """Make a token's experts depend on it alone, so that every engine routes alike, and evenly.

    The engines' random layers differ in size, so far larger embeddings drown them out.
    """
    import torch

    for name, parameter in model.named_parameters():
        generator, layer = torch.Generator(parameter.device).manual_seed(0), name.rpartition(".")[0]
        if layer.endswith("norm"):
            parameter.data.fill_(1)
        elif layer.endswith("embed_tokens"):
            parameter.data.normal_(0, 1e9, generator=generator)
        elif layer.endswith((*_ROUTERS, "lm_head")) and parameter.dtype == torch.bfloat16:
            parameter.data.normal_(0, parameter.shape[-1] ** -0.5, generator=generator)


def _tokens_a_second(llm: Any, load: Load) -> float:
    from vllm import SamplingParams

    words, draw = range(llm.model_config.get_vocab_size()), random.Random(0).choices
    prompts = [
        {"prompt_token_ids": draw(words, k=load.prompt_tokens)} for _ in range(load.requests)
    ]
    sampling = SamplingParams(
        max_tokens=load.new_tokens, ignore_eos=True, temperature=0, detokenize=False
    )
    seconds = []
    for _ in range(_REPEATS):
        start = time.perf_counter()
        llm.generate(prompts, sampling, use_tqdm=False)
        seconds.append(time.perf_counter() - start)
    return load.counted_tokens / statistics.median(seconds)
