"""GPTQ over a model on disk. Each block is quantized when the first of its layers is asked for."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from nvfp4_linear.calibration.block import BlockQuantizer, global_scales
from nvfp4_linear.checkpoint.base import Format
from nvfp4_linear.checkpoint.layer import Parts, recognize
from nvfp4_linear.weight import NVFP4Weight
from weight_tools.calibration.blockwise import Batch, Streamer
from weight_tools.storage.reader import Reader


class BlockSequence:
    """Ask for layers in the order of their blocks.

    A resumed job skips those that it has written to `draft`, in the format `form`. The text is then
    taken through them as they are stored, so the result is that of a job that never stopped.
    """

    def __init__(
        self, streamer: Streamer, windows: Tensor, layers: Iterable[str], draft: Path, form: Format
    ) -> None:
        self._streamer, self._draft, self._format = streamer, draft, form
        self._layers, model = set(layers), streamer.model
        self._block_of = {
            layer: block for block in range(len(model.blocks)) for layer in model.linears(block)
        }
        self._original, self._quantized = streamer.start(windows), streamer.start(windows)
        self._next = 0
        self._ready: dict[str, NVFP4Weight] = {}

    def __contains__(self, layer: str) -> bool:
        """False for a layer that the model's predictions do not use, such as a draft head's."""
        return layer in self._block_of

    def block_name(self, layer: str) -> str | None:
        return self._streamer.model.block_name(self._block_of[layer]) if layer in self else None

    def weight(self, layer: str) -> NVFP4Weight:
        model = self._streamer.model
        while (number := self._next) <= self._block_of[layer]:
            with model.loaded(number):
                linears = {n: x for n, x in model.linears(number).items() if n in self._layers}
                block = BlockQuantizer(model.blocks[number], linears, global_scales(linears))
                original, quantized = (
                    [_Feed(self._streamer, number, batch) for batch in batches]
                    for batches in (self._original, self._quantized)
                )
                if number == self._block_of[layer]:
                    self._ready = block.run(original, quantized, not model.is_one_block)
                else:
                    block.replay(original, quantized, self._written(block.layers))
            self._next += 1
        return self._ready.pop(layer)

    def _written(self, layers: Iterable[str]) -> dict[str, NVFP4Weight]:
        draft = Reader(self._draft)
        weights = {}
        for layer in layers:
            parts = Parts(*(f"{layer}.{name}" for name in self._format.names[:3]))
            stored = recognize(layer, parts, draft.specs, (), self._format.in_features(layer))
            weights[layer] = stored.nvfp4(draft.read)
        return weights


@dataclass
class _Feed:
    streamer: Streamer
    block: int
    batch: Batch

    def input(self) -> Tensor:
        return self.batch.hidden.to(self.streamer.model.device)

    def output(self) -> Tensor:
        return self.streamer.output(self.block, self.batch)

    def advance(self) -> Tensor:
        self.streamer.advance(self.block, [self.batch])
        return self.batch.hidden
