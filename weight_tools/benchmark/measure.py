"""Check every contender on one shape, then time them."""

from collections.abc import Iterator, Sequence
from importlib import metadata

import torch
from torch import Tensor

from nvfp4_linear.backends import check_settings, choose_backend
from nvfp4_linear.backends.reference import rounded_tokens, rounded_weight
from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.quantize import quantize
from weight_tools.benchmark.contenders import OURS, contenders
from weight_tools.benchmark.results import Measurement
from weight_tools.benchmark.shapes import Shape
from weight_tools.benchmark.timing import Replay, copies_needed, race

TOLERANCE = 2**-7  # relative error: a bfloat16 rounding of the weights and one of the output


def describe_machine(backend: str, activations: str) -> dict[str, str]:
    check_settings(backend, activations)
    if not torch.cuda.is_available():
        raise NVFP4Error("bench times GPU kernels, and PyTorch finds no GPU. Run it where one is.")
    chosen = choose_backend(torch.device("cuda"), backend, activations, torch.bfloat16).backend
    machine = {
        "gpu": torch.cuda.get_device_name(),
        "backend": chosen.name,
        "activations": activations,
    }
    for package in ("nvfp4-tl", "torch", "tilelang", "humming-kernels"):
        for distribution in metadata.distributions(name=package):
            machine.setdefault(package, distribution.version)
    return machine


def measure(
    shape: Shape, token_counts: Sequence[int], backend: str, activations: str
) -> Iterator[Measurement]:
    """Gaussian weights and bfloat16 activations: zeros would draw less power and run faster."""
    torch.manual_seed(0)
    weight = quantize(torch.randn(shape, device="cuda", dtype=torch.bfloat16) * 0.02, "rtn")
    ours = choose_backend(torch.device("cuda"), backend, activations, torch.bfloat16).backend
    precisions = {"a16", *ours.precisions} if activations == "auto" else {"a16", activations}
    layers = {
        name: [make(weight) for _ in range(copies_needed(shape))]
        for name, make in contenders(shape.columns, backend, activations).items()
    }
    for tokens in token_counts:
        with torch.inference_mode():
            x = torch.randn(tokens, shape.columns, device="cuda", dtype=torch.bfloat16)
            products = {p: rounded_tokens(x, p) @ rounded_weight(weight, p).T for p in precisions}
            for name, copies in layers.items():
                allowed = list(products.values()) if name == OURS else [products["a16"]]
                for layer in copies:
                    check(layer(x), allowed, f"{name} at {shape} with {tokens} tokens")
            times = race({name: Replay(copies, x) for name, copies in layers.items()})
        yield Measurement(shape, tokens, times)


def check(y: Tensor, products: Sequence[Tensor], label: str) -> None:
    """`y` must be one of `products`: a backend may choose its precision by the token count."""
    error = min(float((y - product).norm() / product.norm()) for product in products)
    if not error <= TOLERANCE:
        raise NVFP4Error(
            f"{label} is wrong: its relative error is {error:.3g}, and {TOLERANCE:.3g} is allowed. "
            "It was not timed. Please report this."
        )
