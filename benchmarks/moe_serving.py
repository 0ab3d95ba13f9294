"""vLLM's tokens a second on a mixture of experts shaped like Qwen3-30B-A3B, with random weights.

python benchmarks/moe_serving.py stock --json stock.json
python benchmarks/moe_serving.py ours --against stock.json

`stock` is vLLM's own NVFP4 path. Both run with whole-model CUDA graphs for decoding and without
torch.compile, and each load's best of three runs counts.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Load(NamedTuple):
    requests: int
    prompt_tokens: int
    new_tokens: int

    @property
    def counted_tokens(self) -> int:
        return self.requests * (self.prompt_tokens if self.new_tokens == 1 else self.new_tokens)


LOADS = {
    "decode_1": Load(1, 16, 256),
    "decode_16": Load(16, 16, 256),
    "decode_128": Load(128, 16, 128),
    "prefill": Load(16, 2048, 1),
}
MODEL = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "dtype": "bfloat16",
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "head_dim": 128,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "vocab_size": 151936,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
}
FORMATS: dict[str, dict[str, Any]] = {
    "stock": {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16},
    "ours": {"quant_method": "nvfp4_tl", "format_version": 1},
}
ENGINE = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "max_model_len": 4096,
    "max_num_seqs": 128,
    "gpu_memory_utilization": 0.4,
    "enable_prefix_caching": False,
    "compilation_config": {
        "mode": 0,
        "cudagraph_mode": "FULL_DECODE_ONLY",
        "cudagraph_capture_sizes": [1, 16, 128],
    },
}
REPEATS = 3
MOST_UNEVEN = 4


class RoutingControl:
    """Mixed into vLLM's worker."""

    model_runner: Any

    def spread_routing(self) -> None:
        """Make a token's experts depend on that token alone, so that both kinds route alike.

        The two kinds' dummy layers differ in size, so far larger embeddings drown them out. The
        routers' logits get a spread of 1: far more or far less would end in ties.
        """
        model = self.model_runner.get_model()
        for layer in model.model.layers:
            layer.post_attention_layernorm.weight.data.fill_(1)
        router = model.config.hidden_size**-0.5
        spreads = {"embed_tokens.weight": 1000.0, "mlp.gate.weight": router, "lm_head.weight": 40.0}
        chosen = sorted(
            item for item in model.named_parameters() if item[0].endswith(tuple(spreads))
        )
        for seed, (name, parameter) in enumerate(chosen):
            spread = next(spread for end, spread in spreads.items() if name.endswith(end))
            generator = torch.Generator(parameter.device).manual_seed(seed)
            parameter.data.normal_(0, spread, generator=generator)

    def start_watching(self) -> None:
        """Note every layer's choice of experts, and the final hidden states."""
        model = self.model_runner.get_model()
        choices: list[Tensor] = []
        outputs: list[Tensor] = []
        for layer in model.model.layers:
            layer.mlp.experts.router.set_capture_fn(lambda ids: choices.append(ids.clone()))
        hook = model.model.norm.register_forward_hook(lambda _, __, y: outputs.append(y[0].clone()))
        self.watched = choices, outputs, hook

    def stop_watching(self) -> dict[str, float]:
        """The tokens of the idlest and of the busiest expert, as shares of an even split."""
        model = self.model_runner.get_model()
        choices, outputs, hook = self.watched
        hook.remove()
        for layer in model.model.layers:
            layer.mlp.experts.router.set_capture_fn(None)
        if not all(output.isfinite().all() for output in outputs):
            raise RuntimeError("The hidden states are not finite, so the routing means nothing.")
        experts = model.config.num_experts
        counts = torch.stack([ids[ids >= 0].bincount(minlength=experts) for ids in choices]).float()
        shares = counts / counts.mean(dim=1, keepdim=True)
        if shares.max() > MOST_UNEVEN:
            raise RuntimeError(f"An expert got {shares.max():.1f} times its share of the tokens.")
        return {"idlest": round(float(shares.min()), 2), "busiest": round(float(shares.max()), 2)}


def seconds_for(llm: Any, load: Load) -> float:
    from vllm import SamplingParams

    words, draw = range(llm.model_config.get_vocab_size()), random.Random(0).choices
    prompts = [
        {"prompt_token_ids": draw(words, k=load.prompt_tokens)} for _ in range(load.requests)
    ]
    settings = {"ignore_eos": True, "temperature": 0, "detokenize": False}
    sampling = SamplingParams(max_tokens=load.new_tokens, **settings)
    start = time.perf_counter()
    llm.generate(prompts, sampling, use_tqdm=False)
    return time.perf_counter() - start


def measure(
    kind: str, model: Mapping[str, Any], loads: Mapping[str, Load], **engine: Any
) -> dict[str, Any]:
    """Each load's tokens a second, the seconds to start, and how even the routing was."""
    from vllm import LLM

    with tempfile.TemporaryDirectory() as folder:
        routers = [f"model.layers.{n}.mlp.gate" for n in range(model["num_hidden_layers"])]
        config = {**model, "quantization_config": FORMATS[kind] | {"ignore": ["lm_head", *routers]}}
        Path(folder, "config.json").write_text(json.dumps(config))
        start = time.perf_counter()
        llm = LLM(
            folder,
            quantization="nvfp4_tl" if kind == "ours" else None,
            worker_extension_cls=f"{__name__}.RoutingControl",
            **engine,
        )
        result: dict[str, Any] = {"start_seconds": round(time.perf_counter() - start)}

        llm.collective_rpc("spread_routing")
        llm.collective_rpc("start_watching")
        seconds_for(llm, loads["prefill"]._replace(requests=1))  # outside the CUDA graphs
        (result["routing"],) = llm.collective_rpc("stop_watching")
        for name, load in loads.items():
            best = min(seconds_for(llm, load) for _ in range(REPEATS))
            result[name] = round(load.counted_tokens / best)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=FORMATS)
    parser.add_argument("--layers", type=int, default=48, help="as the real model has")
    parser.add_argument("--activations", default="auto")
    parser.add_argument("--json", type=Path, help="write the results here")
    parser.add_argument("--against", type=Path, help="an earlier run's --json, to divide by")
    args = parser.parse_args()

    model = MODEL | {"num_hidden_layers": args.layers}
    settings = {"nvfp4_tl": {"activations": args.activations}}
    result = measure(args.kind, model, LOADS, additional_config=settings, **ENGINE)
    result |= {"layers": args.layers, "device": torch.cuda.get_device_name()}
    print("RESULT", args.kind, result)
    if args.json:
        args.json.write_text(json.dumps(result))
    if args.against:
        earlier = json.loads(args.against.read_text())
        ratios = {name: result[name] / earlier[name] for name in LOADS}
        ratios["geometric mean"] = statistics.geometric_mean(ratios.values())
        print("RATIOS", ", ".join(f"{name} {ratio:.3f}" for name, ratio in ratios.items()))


if __name__ == "__main__":
    main()
