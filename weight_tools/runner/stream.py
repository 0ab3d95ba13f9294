"""Text on its way through a model, held between two decoder blocks.

The model's own `forward` runs twice for each batch, with stand-ins for the blocks: once to learn
what it would pass to each of them, and once to turn the last block's output into logits. In
between, the caller takes all the text through one block after another.
"""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from weight_tools.runner.model import Model
from weight_tools.runner.skeleton import cannot_run

BATCH_WINDOWS = 2
PROBE_TOKENS = 8


class StopForward(Exception):
    """Raised inside a forward pass of which the rest is not needed."""


@dataclass
class Batch:
    tokens: Tensor  # [windows, length]
    hidden: Tensor  # the next block's input, on the CPU
    calls: list[tuple[tuple, dict[str, Any]]]  # each block's other arguments


class Streamer:
    """Making one reads every weight, and proves that this model can be run block by block."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._extras: list[tuple | None] = []  # what each block returns beside its hidden states
        tokens = torch.arange(PROBE_TOKENS).unsqueeze(0)
        expected = model.logits(tokens, self._probe)
        if not expected.isfinite().all():
            raise cannot_run(model.weights, "its logits are not finite")
        [batch] = self.start(tokens)
        for block in range(len(model.blocks)):
            with model.loaded(block):
                self.advance(block, [batch])
        if (self.logits(batch) - expected).norm() > 1e-4 * expected.norm():
            raise cannot_run(model.weights, "its blocks pass on more than their hidden states")

    def start(self, windows: Tensor) -> list[Batch]:
        """`windows` of tokens, brought as far as the first block."""
        return [self._start(tokens) for tokens in windows.split(BATCH_WINDOWS)]

    def output(self, block: int, batch: Batch) -> Tensor:
        """What a loaded block makes of `batch`."""
        args, kwargs = batch.calls[block]
        hidden = batch.hidden.to(self.model.device, copy=True)  # a block may add to it in place
        output = self.model.run_block(block, hidden, *args, **kwargs)
        return output if isinstance(output, Tensor) else output[0]

    def advance(self, block: int, batches: list[Batch]) -> None:
        """Take `batches` through a loaded block."""
        for batch in batches:
            batch.hidden = self.output(block, batch).cpu()

    def logits(self, batch: Batch) -> Tensor:
        """Of a batch that has passed every block."""
        hidden = batch.hidden.to(self.model.device)
        return self.model.logits(
            batch.tokens, lambda block, *_, **__: self._as_output(block, hidden)
        )

    def _start(self, tokens: Tensor) -> Batch:
        batch = Batch(tokens, torch.empty(0), [])

        def record(block: int, /, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
            if block == 0:
                batch.hidden = hidden_states.cpu()
            batch.calls.append((args, kwargs))
            if block == len(self.model.blocks) - 1:
                raise StopForward
            return self._as_output(block, hidden_states)

        with suppress(StopForward):
            self.model.logits(tokens, record)
        return batch

    def _probe(self, block: int, /, *args: Any, **kwargs: Any) -> Any:
        if block != len(self._extras):
            raise cannot_run(self.model.weights, "its blocks do not run once each, in order")
        with self.model.loaded(block):
            output = self.model.run_block(block, *args, **kwargs)
        self._extras.append(None if isinstance(output, Tensor) else (None,) * (len(output) - 1))
        return output

    def _as_output(self, block: int, hidden: Tensor) -> Any:
        extras = self._extras[block]
        return hidden if extras is None else (hidden, *extras)
