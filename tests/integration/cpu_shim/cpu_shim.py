"""Run the official CUDA wheel of vLLM on a CPU, for tests.

With this folder on PYTHONPATH, vLLM finds the two entry points below through the dist-info beside
them. It then uses its own CPU runner, with plain PyTorch standing in for the native ops.
"""

import importlib


def platform():
    return "cpu_shim_platform.ShimPlatform"


def install_ops():
    importlib.import_module("cpu_shim_ops")  # first, since what the next imports binds those ops
    importlib.import_module("cpu_shim_recurrent")
    importlib.import_module("cpu_shim_experts")
    ernie = importlib.import_module("vllm.model_executor.layers.rotary_embedding.ernie45_vl_rope")
    rope = ernie.Ernie4_5_VLRotaryEmbedding
    rope.forward_cpu = rope.forward_native  # the one that it inherits passes an argument too many
