"""Estimate what errors in each layer would add to the KL divergence.

To second order, independent errors d cost the sum of E[(g d)^2] / 2, where g is the gradient of the
log-probability of tokens drawn from the model's own predictions. So one backward pass, a block at a
time, rates every layer's weights, or every channel of its input.
"""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import cross_entropy

from nvfp4_linear.calibration.hooks import on_input
from nvfp4_linear.quantize import quantize
from weight_tools.calibration.blockwise import Batch, Streamer
from weight_tools.terminal import progress

MOST_WINDOWS = 8  # every block's input is kept for them


def measure_harm(streamer: Streamer, windows: Tensor) -> dict[str, float]:
    """What `--method search` costs, in nats a token, for each layer that could be quantized."""
    harm: dict[str, float] = {}
    backward = _Backward(streamer, windows)
    for block, batches in backward.blocks("Finding sensitive layers"):
        weights = {layer: linear.weight for layer, linear in streamer.model.linears(block).items()}
        errors = {layer: quantize(each).dequantize() - each for layer, each in weights.items()}
        harm |= dict.fromkeys(weights, 0.0)
        for weight in weights.values():
            weight.requires_grad_()
        for batch in batches:
            for layer, gradient in backward.through(block, batch, weights).items():
                harm[layer] += float((gradient * errors[layer]).square().sum())
    return {layer: total / (2 * backward.tokens) for layer, total in harm.items()}


def measure_channels(streamer: Streamer, windows: Tensor) -> dict[str, Tensor]:
    """The sum of g^2 for each channel of each layer's input, over all the layers that read it."""
    sums: dict[str, Tensor] = {}
    backward = _Backward(streamer, windows)
    for block, batches in backward.blocks("Finding sensitive channels"):
        for batch in batches:
            inputs: dict[str, Tensor] = {}
            with on_input(streamer.model.linears(block), inputs.__setitem__):
                gradients = backward.through(block, batch, inputs)
            for layer, x in gradients.items():
                if x.shape[:-1].numel() == batch.tokens.numel():
                    rows = x.reshape(*batch.tokens.shape, -1)[:, 1:]  # the first may be a sink
                    sums[layer] = rows.square().sum(dim=(0, 1)).cpu() + sums.get(layer, 0)
    return sums


class _Backward:
    """One backward pass over a few of the windows."""

    def __init__(self, streamer: Streamer, windows: Tensor) -> None:
        self._streamer, self._windows = streamer, windows[:: -(-len(windows) // MOST_WINDOWS)]
        self.tokens = self._windows.numel()
        self._gradients: deque[Tensor] = deque()  # for the batches, after the current block

    def blocks(self, title: str) -> Iterator[tuple[int, list[Batch]]]:
        """Each block, loaded, from the last; and its batches, to take `through` it in order."""
        streamer, model = self._streamer, self._streamer.model
        batches, inputs = streamer.start(self._windows), []
        with progress(title, 2 * len(model.blocks), "block") as advance:
            for block in range(len(model.blocks)):
                inputs.append([replace(batch) for batch in batches])
                with model.loaded(block):
                    streamer.advance(block, batches)
                advance(1, model.block_name(block))
            generator = torch.Generator(model.device).manual_seed(0)
            self._gradients.extend(self._last_gradient(batch, generator) for batch in batches)
            for block in reversed(range(len(model.blocks))):
                with model.loaded(block):
                    yield block, inputs.pop()
                advance(1, model.block_name(block))

    def through(self, block: int, batch: Batch, wanted: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The gradients of those of `wanted` that the block uses, which is read once it has run."""
        # Fused attentions sum gradients in any order, and a resumed job must get the same bits.
        with sdpa_kernel(SDPBackend.MATH):
            output = self._streamer.output(block, batch := _tracked(batch))
        tracked = {name: x for name, x in wanted.items() if x.requires_grad}
        after = self._gradients.popleft().to(output.device)
        before, *found = torch.autograd.grad(
            output, [batch.hidden, *tracked.values()], after, allow_unused=True
        )
        self._gradients.append(before)
        return {name: x for name, x in zip(tracked, found, strict=True) if x is not None}

    def _last_gradient(self, batch: Batch, generator: torch.Generator) -> Tensor:
        logits = self._streamer.logits(batch := _tracked(batch)).flatten(0, 1)
        drawn = logits.detach().softmax(dim=1).multinomial(1, generator=generator).squeeze(1)
        return torch.autograd.grad(cross_entropy(logits, drawn, reduction="sum"), batch.hidden)[0]


def _tracked(batch: Batch) -> Batch:
    return replace(batch, hidden=batch.hidden.detach().requires_grad_())
