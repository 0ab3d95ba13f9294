"""Estimate what rounding each layer alone would add to the KL divergence.

To second order, independent errors d in the weights cost the sum of E[(g d)^2] / 2, where g is a
weight's gradient of the log-probability of tokens drawn from the model's own predictions. So one
backward pass, a block at a time, rates every layer. The errors are those of `--method search`.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from nvfp4_linear.quantize import quantize
from weight_tools.calibration.blockwise import Batch, Streamer
from weight_tools.terminal import progress

MOST_WINDOWS = 8  # every block's input is kept for them


def measure_harm(streamer: Streamer, windows: Tensor) -> dict[str, float]:
    """In nats a token, for each layer that could be quantized."""
    model, windows = streamer.model, windows[:: -(-len(windows) // MOST_WINDOWS)]
    batches, inputs = streamer.start(windows), []
    sums: dict[str, float] = {}
    with progress("Finding sensitive layers", 2 * len(model.blocks), "block") as advance:
        for block in range(len(model.blocks)):
            inputs.append([replace(batch) for batch in batches])
            with model.loaded(block):
                streamer.advance(block, batches)
            advance(1, model.block_name(block))
        generator = torch.Generator(model.device).manual_seed(0)
        gradients = [_last_gradient(streamer, batch, generator) for batch in batches]
        for block in reversed(range(len(model.blocks))):
            with model.loaded(block):
                gradients, block_sums = _go_back(streamer, block, inputs.pop(), gradients)
            sums |= block_sums
            advance(1, model.block_name(block))
    return {layer: total / (2 * windows.numel()) for layer, total in sums.items()}


def _last_gradient(streamer: Streamer, batch: Batch, generator: torch.Generator) -> Tensor:
    logits = streamer.logits(batch := _tracked(batch)).flatten(0, 1)
    drawn = logits.detach().softmax(dim=1).multinomial(1, generator=generator).squeeze(1)
    return torch.autograd.grad(cross_entropy(logits, drawn, reduction="sum"), batch.hidden)[0]


def _go_back(
    streamer: Streamer, block: int, batches: list[Batch], gradients: list[Tensor]
) -> tuple[list[Tensor], dict[str, float]]:
    """From the gradients after a block: those before it, and each layer's sum of (g d)^2."""
    weights = {layer: linear.weight for layer, linear in streamer.model.linears(block).items()}
    errors = {layer: quantize(weight).dequantize() - weight for layer, weight in weights.items()}
    tracked = [weight.requires_grad_() for weight in weights.values()]
    earlier, sums = [], dict.fromkeys(weights, 0.0)
    for batch, gradient in zip(map(_tracked, batches), gradients, strict=True):
        output = streamer.output(block, batch)
        before, *of_weights = torch.autograd.grad(
            output, [batch.hidden, *tracked], gradient.to(output.device), allow_unused=True
        )
        earlier.append(before)
        for layer, of_weight in zip(weights, of_weights, strict=True):
            if of_weight is not None:  # an expert may have had no tokens
                sums[layer] += float((of_weight * errors[layer]).square().sum())
    return earlier, sums


def _tracked(batch: Batch) -> Batch:
    return replace(batch, hidden=batch.hidden.detach().requires_grad_())
