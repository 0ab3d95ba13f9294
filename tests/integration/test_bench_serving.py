"""`weight_tools bench --serving` starts an engine from a config alone, and routes evenly."""

from unittest import mock

import torch

from nvfp4_linear.backends.reference import ReferenceBackend
from tests.integration import engine
from tests.integration.checkpoints import COMMON, MODELS
from weight_tools.gpu.serving import Load, serve

EXPERTS = 16


def serve_a_tiny_mixture():
    torch.compiler.set_stance("force_eager")
    config = COMMON | MODELS["qwen3_moe"] | {"model_type": "qwen3_moe", "num_experts": EXPERTS}
    config |= {"architectures": ["Qwen3MoeForCausalLM"], "hidden_size": 256, "vocab_size": 1000}
    options = engine.SMALL | {"dtype": "bfloat16", "compilation_config": None}
    counts, experts = torch.zeros(EXPERTS), ReferenceBackend.experts

    def counting(self, x, ids, *rest, **named):
        if len(ids) == 60:
            counts.add_(ids.flatten().bincount(minlength=EXPERTS))
        return experts(self, x, ids, *rest, **named)

    with mock.patch.object(ReferenceBackend, "experts", counting):
        rates = serve(config, "ours", {}, [Load(2, 4, 2), Load(1, 60, 1)], **options)
    return rates, counts / counts.mean()


def test_tokens_spread_over_dummy_experts(run):
    rates, shares = run(serve_a_tiny_mixture).value
    assert list(rates) == ["2 req", "prefill"] and min(rates.values()) > 0
    assert shares.min() > 0.3 and shares.max() < 2
