"""What the tests do with vLLM. A Runner calls these, in a process of their own."""

import os

import torch

from tests.integration.checkpoints import PROMPT

NEW_TOKENS = 3
FLAG = {"quantization": "nvfp4_tl"}
SMALL = {
    "dtype": "float32",
    "enforce_eager": True,
    "skip_tokenizer_init": True,
    "max_model_len": 64,
    "max_num_seqs": 2,
    "max_num_batched_tokens": 64,
    "max_logprobs": -1,
    "kv_cache_memory_bytes": 64 << 20,
    "gpu_memory_utilization": 0.05,
    "enable_prefix_caching": False,
}


def start(folder, environment=None, **options):
    os.environ.update(environment or {})
    from vllm import LLM

    options = SMALL | options
    if options["enforce_eager"]:
        torch.compiler.set_stance("force_eager")  # or the sampler takes seconds to compile
    return LLM(str(folder), **options)


def answer(llm):
    """The tokens of PROMPT and its continuation, and the log-probabilities that follow each."""
    return answers(llm, [None])[0]


def answers(llm, adapters):
    """An answer for each LoRA request or None, from one batch."""
    from vllm import SamplingParams

    vocabulary = llm.model_config.get_vocab_size()
    prompt = [token % vocabulary for token in PROMPT]
    sampling = SamplingParams(
        max_tokens=NEW_TOKENS,
        temperature=0,
        ignore_eos=True,
        detokenize=False,
        logprobs=vocabulary,
        prompt_logprobs=vocabulary,
    )
    prompts = [{"prompt_token_ids": prompt}] * len(adapters)
    replies = llm.generate(prompts, sampling, use_tqdm=False, lora_request=adapters)
    return [_answer_in(reply, vocabulary) for reply in replies]


def _answer_in(reply, vocabulary):
    steps = reply.prompt_logprobs[1:] + reply.outputs[0].logprobs
    logprobs = [[step[token].logprob for token in range(vocabulary)] for step in steps]
    return reply.prompt_token_ids + list(reply.outputs[0].token_ids)[:-1], torch.tensor(logprobs)


def load(folder, **options):
    """Start an engine, and give the tensors that its model holds."""
    return held_tensors(start(folder, **options))


def loaded_floats(folder, draft_of=None, **options):
    """The model's parameters as soon as they are loaded, with NVFP4 ones as the floats they mean.

    Nothing is run, so this needs none of the model's kernels.
    """
    from cpu_shim_loading import pretend_to_have_kernels
    from vllm.model_executor.model_loader import base_loader

    class Loaded(Exception):
        pass

    def stop(model, *_):
        raise Loaded(_as_floats(model))

    target = draft_of and start(draft_of)
    torch.use_deterministic_algorithms(True, warn_only=True)  # what is never loaded is then NaN
    pretend_to_have_kernels()
    base_loader.process_weights_after_loading = stop
    try:
        load_draft(target, folder) if target else start(folder, **{"dtype": "bfloat16"} | options)
    except Loaded as loaded:
        return loaded.args[0]
    raise AssertionError("the engine did not stop")


def load_draft(llm, folder, **options):
    """As vLLM's speculator loads it. The runner for CPUs without Triton cannot speculate."""
    from vllm.config import SpeculativeConfig, set_current_vllm_config
    from vllm.model_executor.model_loader import get_model

    config = llm.llm_engine.vllm_config
    config.speculative_config = SpeculativeConfig(
        model=str(folder),
        num_speculative_tokens=1,
        target_model_config=config.model_config,
        target_parallel_config=config.parallel_config,
        **options,
    )
    with set_current_vllm_config(config):
        draft_config = config.speculative_config.draft_model_config
        return get_model(vllm_config=config, model_config=draft_config)


def _as_floats(model):
    floats = {name: parameter.data.float() for name, parameter in model.named_parameters()}
    for path, layer in model.named_modules():
        made = {}
        if loader := vars(layer).get("nvfp4_loader"):
            loader.check_complete(is_bypassed=False)
            places = range(len(loader.share.experts))
            for stack in "w13", "w2":
                matrices = [loader.matrix(layer, stack, place).dequantize() for place in places]
                made[f"{path}.{stack}_weight"] = torch.stack(matrices)
        elif loader := getattr(vars(layer).get("quant_method"), "loader", None):
            made[f"{path}.weight"] = loader.finish(layer, is_bypassed=False).dequantize()
        for name, values in made.items():
            floats[name] = values
            del floats[f"{name}_scale"], floats[f"{name}_scale_2"]
    return floats


def ask(folder, **options):
    return answer(start(folder, **options))


def serve(folder, **options):
    """Start an engine and ask it once. Gives its answer, and the tensors that its model holds."""
    llm = start(folder, **options)
    return answer(llm), held_tensors(llm)


def start_with_adapters(folder, adapters, **options):
    """Gives the engine, and a request for each folder in `adapters`. None stays None."""
    from vllm.lora.request import LoRARequest

    room = {"max_loras": 2, "max_lora_rank": 8, "max_num_seqs": 3}
    requests = [path and LoRARequest(str(n), n, str(path)) for n, path in enumerate(adapters, 1)]
    return start(folder, enable_lora=True, **room | options), requests


def serve_with_adapters(folder, adapters, **options):
    return answers(*start_with_adapters(folder, adapters, **options))


def as_rank(rank, ranks, port):
    """The options of one rank of an engine, started as torchrun would."""
    environment = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "MASTER_PORT": port}
    return {
        "environment": {"MASTER_ADDR": "127.0.0.1"} | {k: str(v) for k, v in environment.items()},
        "distributed_executor_backend": "external_launcher",
        "seed": 0,
    }


def serve_as_rank(folder, rank, ranks, port, **options):
    """One rank of a tensor-parallel engine."""
    return serve(folder, tensor_parallel_size=ranks, **as_rank(rank, ranks, port), **options)


def serve_after_reloading(first, second, **options):
    llm = start(first, **FLAG, **options)
    llm.collective_rpc("reload_weights", kwargs={"weights_path": str(second)})
    return answer(llm)


def model_of(llm):
    return llm.apply_model(lambda model: model)[0]


def held_tensors(llm):
    return {name: tensor.data.clone() for name, tensor in model_of(llm).state_dict().items()}


def compile_without_cpp():
    """Have Inductor call ATen, since a C++ compiler would take most of a minute over a model."""
    from torch._inductor import config

    config.fallback_by_default = True
