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
    (reply,) = llm.generate({"prompt_token_ids": prompt}, sampling, use_tqdm=False)
    steps = reply.prompt_logprobs[1:] + reply.outputs[0].logprobs
    logprobs = [[step[token].logprob for token in range(vocabulary)] for step in steps]
    return prompt + list(reply.outputs[0].token_ids)[:-1], torch.tensor(logprobs)


def load(folder, **options):
    """Start an engine, and give the tensors that its model holds."""
    return held_tensors(start(folder, **options))


def serve(folder, **options):
    """Start an engine and ask it once. Gives its answer, and the tensors that its model holds."""
    llm = start(folder, **options)
    return answer(llm), held_tensors(llm)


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
