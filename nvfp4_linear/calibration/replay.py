"""Bring a batch to any block of a model, without running the blocks before it again.

The model's own `forward` runs each time, so whatever it passes to a block is new and right, be
that one stream or two, masks or an empty cache. Finished blocks only hand back what they returned.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from nvfp4_linear.errors import NVFP4Error


class _Reached(Exception):
    """Ends the model's forward at the block."""


class Block(NamedTuple):
    name: str
    module: nn.Module
    frees: nn.Module | None = None  # an earlier block, whose output no later one reads


class Batch(NamedTuple):
    args: tuple
    kwargs: dict[str, Any]
    seed: int  # drift is the difference between two runs, so both must draw the same noise

    @classmethod
    def of(cls, model: nn.Module, data: Any, seed: int) -> Self:
        """A mapping, tuple or list is several arguments, unless `forward` cannot take it so."""
        args, kwargs = (data,), dict[str, Any]()
        if isinstance(data, Mapping | tuple | list):
            spread: Any = ((), dict(data)) if isinstance(data, Mapping) else (tuple(data), {})
            if _takes(model, *spread) or not _takes(model, args, kwargs):
                args, kwargs = spread
        return cls(args, kwargs, seed)

    def copy(self) -> Self:
        args, kwargs = tree_map_only(Tensor, Tensor.clone, (self.args, self.kwargs))
        return self._replace(args=args, kwargs=kwargs)

    def run(self, model: nn.Module) -> Any:
        """On a copy, which the model may change in place. The caller's random state is kept."""
        args, kwargs, seed = self.copy()
        generators = torch.default_generator, *torch.cuda.default_generators
        with ExitStack() as stack:
            for generator in generators:
                stack.callback(generator.set_state, generator.get_state())
                generator.manual_seed(seed)
            return model(*args, **kwargs)


def _takes(model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> bool:
    try:
        inspect.signature(model.forward).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def first_tensor(values: Any) -> Tensor:
    """The hidden states among a block's arguments or results."""
    tensors = (value for value in tree_leaves(values) if isinstance(value, Tensor))
    return next(tensors, torch.empty(0))


@dataclass(frozen=True)
class _Kept:
    """A tensor that waits on the CPU, or that is forgotten and comes back as NaN."""

    values: Tensor
    device: torch.device

    def restore(self) -> Tensor:
        if self.values.is_meta:
            return torch.full_like(self.values, torch.nan, device=self.device)
        return self.values.to(self.device, copy=True)

    def forget(self) -> "_Kept":
        is_float = self.values.is_floating_point()
        return _Kept(self.values.to("meta"), self.device) if is_float else self


def keep(values: Any) -> Any:
    return tree_map_only(Tensor, lambda x: _Kept(x.to("cpu", copy=True), x.device), values)


def restore(kept: Any) -> Any:
    return tree_map_only(_Kept, _Kept.restore, kept)


@contextmanager
def forward_replaced(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    own = vars(module).get("forward")
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        if own is not None:
            vars(module)["forward"] = own


@contextmanager
def watched(module: nn.Module, see: Callable[[Any, Any], None]) -> Iterator[None]:
    """Call `see(arguments, output)` after `forward`, before any hook has changed the output."""
    forward = module.forward

    def watching(*args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        see((args, kwargs), output)
        return output

    with forward_replaced(module, watching):
        yield


class Replay:
    """A `Feed` for each of `blocks` in turn."""

    def __init__(self, model: nn.Module, batch: Batch, blocks: Sequence[Block]) -> None:
        self._model, self._batch, self._blocks = model, batch, blocks
        self._finished: dict[nn.Module, Any] = {}

    def input(self) -> Tensor:
        inputs = []

        def stop(*args: Any, **kwargs: Any) -> None:
            inputs.append(first_tensor((args, kwargs)))
            raise _Reached

        with forward_replaced(self._block.module, stop):
            self._run_model()
        return inputs[0]

    def output(self) -> Tensor:
        return first_tensor(self.results())

    def advance(self) -> Tensor:
        results = self.results()
        self.finish(keep(results))
        return first_tensor(results)

    def results(self) -> Any:
        """All that the block returns."""
        block, outputs = self._block.module, []

        def stop(*_: Any) -> None:  # as the last hook, so that the others have run
            raise _Reached

        with watched(block, lambda _, y: outputs.append(y)), block.register_forward_hook(stop):
            self._run_model()
        if not outputs:
            raise NVFP4Error(
                f"The model ran {self._block.name} on a calibration batch, but not when it was "
                "given that batch again. Ignore that block, or use the method search."
            )
        return outputs[0]

    def finish(self, kept: Any) -> None:
        block = self._block
        self._finished[block.module] = kept
        if block.frees is not None:
            earlier = self._finished[block.frees]
            self._finished[block.frees] = tree_map_only(_Kept, _Kept.forget, earlier)

    @property
    def _block(self) -> Block:
        return self._blocks[len(self._finished)]

    def _run_model(self) -> None:
        with ExitStack() as stack, suppress(_Reached):
            for module, kept in self._finished.items():
                stand_in = partial(_hand_back, kept)
                stack.enter_context(forward_replaced(module, stand_in))
            self._batch.run(self._model)


def _hand_back(kept: Any, /, *_: Any, **__: Any) -> Any:
    return restore(kept)
