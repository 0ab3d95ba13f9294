"""A model whose decoder blocks hold their weights only while they are in use."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from weight_tools.model.settings import setting
from weight_tools.runner.skeleton import build_skeleton
from weight_tools.runner.weights import Weights


class Model:
    """Computes in float32. The embeddings, the last norm and the head are always loaded."""

    def __init__(self, weights: Weights, device: str) -> None:
        skeleton = build_skeleton(weights, device)
        self.weights, self.device, self.module = weights, device, skeleton.module
        self.blocks: nn.ModuleList = self.module.get_submodule(skeleton.blocks_path)
        self._sources, self._blocks_path = skeleton.sources, skeleton.blocks_path
        self._outside = [n for n in self._sources if not n.startswith(f"{self._blocks_path}.")]
        self._load(self._outside)

    @property
    def vocabulary(self) -> int:
        return len(self.module.get_input_embeddings().weight)

    @property
    def hidden_size(self) -> int:
        return self.module.config.get_text_config().hidden_size

    @property
    def context(self) -> int | None:
        """The most tokens that it reads at once, if it has a limit."""
        return setting(self.weights.config, "max_position_embeddings", "n_positions")

    def linears(self, block: int) -> dict[str, nn.Linear]:
        """A block's layers that can be quantized, by their stored names."""
        return {
            layer: self.module.get_submodule(name.removesuffix(".weight"))
            for name in self._inside(block)
            if (layer := self._sources[name].removesuffix(".weight")) in self.weights.linears
        }

    @contextmanager
    def loaded(self, block: int) -> Iterator[None]:
        names = self._inside(block)
        try:
            self._load(names)
            yield
        finally:
            self._release(names)

    @contextmanager
    def whole(self, dtype: torch.dtype) -> Iterator[None]:
        """Hold every weight at once, as `dtype`."""
        try:
            self._load(self._sources, dtype)
            yield
        finally:
            self._release(self._sources)
            self._load(self._outside)

    def logits(self, tokens: Tensor, stand_in: Callable[..., Any]) -> Tensor:
        """Run the model, with `stand_in(block number, *args, **kwargs)` in each block's place."""
        try:
            for number, block in enumerate(self.blocks):
                block.forward = partial(stand_in, number)
            return self.module(input_ids=tokens.to(self.device), use_cache=False).logits
        finally:
            for block in self.blocks:
                del block.forward

    def run_block(self, number: int, /, *args: Any, **kwargs: Any) -> Any:
        """The block's own `forward`, even while it has a stand-in."""
        block = self.blocks[number]
        return type(block).forward(block, *args, **kwargs)

    def _inside(self, block: int) -> list[str]:
        return [name for name in self._sources if name.startswith(f"{self._blocks_path}.{block}.")]

    def _load(self, names: Iterable[str], dtype: torch.dtype = torch.float32) -> None:
        read: dict[str, Tensor] = {}  # tied tensors are held once
        for name in names:
            if (stored := self._sources[name]) not in read:
                values = self.weights.read(stored).to(self.device)
                read[stored] = values.to(dtype) if values.is_floating_point() else values
            self._set(name, read[stored].contiguous())

    def _release(self, names: Iterable[str]) -> None:
        for name in names:
            self._set(name, self._get(name).to("meta"))

    def _get(self, name: str) -> Tensor:
        path, _, leaf = name.rpartition(".")
        return getattr(self.module.get_submodule(path), leaf)

    def _set(self, name: str, values: Tensor) -> None:
        if isinstance(self._get(name), nn.Parameter):
            values = nn.Parameter(values, requires_grad=False)
        path, _, leaf = name.rpartition(".")
        setattr(self.module.get_submodule(path), leaf, values)
