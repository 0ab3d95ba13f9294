"""GPTQ over a whole model: each block is quantized when the first of its layers is asked for."""

from collections.abc import Iterable
from pathlib import Path

from torch import Tensor

from nvfp4_linear.checkpoint.base import Format
from nvfp4_linear.weight import NVFP4Weight
from weight_tools.quantizer.block import BlockQuantizer
from weight_tools.quantizer.draft import Draft
from weight_tools.runner.stream import Streamer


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

    def weight(self, layer: str) -> NVFP4Weight:
        while self._next <= self._block_of[layer]:
            with self._streamer.model.loaded(self._next):
                block = BlockQuantizer(self._streamer, self._next, self._layers)
                if self._next == self._block_of[layer]:
                    self._ready = block.run(self._original, self._quantized)
                else:
                    block.replay(self._original, self._quantized, self._written(block.layers))
            self._next += 1
        return self._ready.pop(layer)

    def _written(self, layers: Iterable[str]) -> dict[str, NVFP4Weight]:
        draft = Draft(self._draft)
        return {layer: self._format.read_weight(layer, draft.read) for layer in layers}
