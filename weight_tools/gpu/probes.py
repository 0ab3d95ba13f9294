"""The steps that can crash or hang. Each runs in its own process, and imports what it needs."""

from typing import Any


def list_gpus() -> list[dict[str, Any]]:
    """The fields of a `Device` for each."""
    import torch

    from nvfp4_linear.backends.chips import architecture

    gpus = []
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        device = torch.device("cuda", index)
        properties = torch.cuda.get_device_properties(device)
        names = {"device": str(device), "name": properties.name, "arch": architecture(device)}
        gpus.append(names | {"memory_bytes": properties.total_memory})
    return gpus


def import_tilelang() -> str:
    """The CUDA toolkit that TileLang compiles with, or nothing."""
    from tilelang.env import CUDA_HOME

    return CUDA_HOME


def self_check(backend: str, device: str, dtype: str, activations: str) -> None:
    import torch

    from nvfp4_linear.backends import BACKENDS, choose_expert_backend

    BACKENDS[backend].warm_up(torch.device(device), getattr(torch, dtype), activations)
    choose_expert_backend(torch.device(device), backend, activations, getattr(torch, dtype))


def time_linears(activations: str) -> dict[str, Any]:
    from weight_tools.gpu import LLAMA_8B, TOKENS, timing
    from weight_tools.gpu.shapes import parse_shapes, parse_tokens

    shapes, tokens = parse_shapes(LLAMA_8B), parse_tokens(TOKENS)
    measured = [m for shape in shapes for m in timing.measure(shape, tokens, "auto", activations)]
    return {"machine": timing.describe_machine("auto", activations)} | timing.summarize(measured)
