"""Make float32 layers compute what the reference backend does at an activation setting."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch import Tensor, nn

from nvfp4_linear.backends.reference import rounded_tokens, rounded_weight
from nvfp4_linear.checkpoint.scheme import Storage
from weight_tools.model.checkpoint import Checkpoint
from weight_tools.runner.hooks import on_input


@contextmanager
def at_precision(
    linears: Mapping[str, nn.Linear], checkpoint: Checkpoint, activations: str
) -> Iterator[None]:
    """Round the inputs of those of `linears` that are NVFP4, and overwrite their weights."""
    stored = {name for name, scheme in checkpoint.layers.items() if scheme.storage == Storage.NVFP4}
    nvfp4 = {name: layer for name, layer in linears.items() if name in stored}
    for name, layer in nvfp4.items():
        weight = checkpoint.nvfp4(name).to(layer.weight.device)
        layer.weight.copy_(rounded_weight(weight, activations))

    def round_input(_name: str, x: Tensor) -> Tensor:
        return rounded_tokens(x.reshape(-1, x.shape[-1]), activations).reshape(x.shape)

    with on_input(nvfp4, round_input):
        yield
