"""Run the official CUDA wheel of vLLM on a CPU, for tests.

With this folder on PYTHONPATH, vLLM finds the two entry points below through the dist-info beside
them. It then uses its own CPU runner, with plain PyTorch standing in for the native ops.
"""


def platform():
    return "cpu_shim_platform.ShimPlatform"


def install_ops():
    import cpu_shim_experts  # noqa: F401
    import cpu_shim_ops  # noqa: F401
