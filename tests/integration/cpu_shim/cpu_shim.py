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
