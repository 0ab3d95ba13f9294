"""Run a model one decoder block at a time, holding only that block's weights.

The model's own `forward` runs twice for each batch, with stand-ins for the blocks: once to learn
what it would pass to each of them, and once to turn the last block's output into logits. In
between, the caller takes all the text through one block after another.

Blocks that a text skips are left out. A decoder that repeats its blocks, or computes between them,
is run whole, as a single block.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from rich.filesize import decimal
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers.modeling_outputs import BaseModelOutputWithPast

from nvfp4_linear.calibration.hooks import StopForward
from nvfp4_linear.checkpoint.settings import setting
from weight_tools.calibration.skeleton import blaming_the_config, build_skeleton, cannot_run
from weight_tools.gpu.device import free_bytes
from weight_tools.model.weights import Weights
from weight_tools.terminal import Advance, progress

BATCH_WINDOWS = 2
PROBE_TOKENS = 8


class Model:
    """Computes in float32. The embeddings, the last norm and the head are always loaded."""

    def __init__(self, weights: Weights, device: str) -> None:
        skeleton = build_skeleton(weights, device)
        self.weights, self.device, self.module = skeleton.weights, device, skeleton.module
        self.has_head, self.is_one_block = skeleton.has_head, False
        self._sources, self._table = skeleton.sources, skeleton.table_path
        path = skeleton.blocks_path
        self.use_blocks([f"{path}.{at}" for at in range(len(self.module.get_submodule(path)))])
        self._outside = [name for name in self._sources if not name.startswith(f"{path}.")]
        self._load(self._outside)

    @property
    def language_model(self) -> Any:
        """The module that takes text alone: a wrapper may insist on an image."""
        inner = getattr(self.module, "language_model", None)
        is_wrapped = self.module.main_input_name != "input_ids" and hasattr(inner, "generate")
        return inner if is_wrapped else self.module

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

    def block_name(self, block: int) -> str:
        return self._paths[block]

    def use_blocks(self, paths: list[str]) -> None:
        self._paths, self.blocks = paths, nn.ModuleList(map(self.module.get_submodule, paths))

    def use_one_block(self) -> None:
        """Make it the whole decoder, less the embeddings."""
        self.is_one_block, decoder = True, self._table.rpartition(".")[0]
        self.use_blocks([decoder])
        inside = set(self._inside(0))
        self._outside = [name for name in self._sources if name not in inside]
        size = sum(self._get(name).numel() for name in inside) * torch.float32.itemsize
        if size > (free := free_bytes(self.device)):
            room = f"{decimal(size)} on the {self.device} device, where {decimal(free)} is free"
            raise cannot_run(self.weights, f"its blocks cannot run one by one, and all need {room}")

    def linears(self, block: int) -> dict[str, nn.Linear]:
        """A block's layers that can be quantized, by their stored names."""
        return {
            layer: self.module.get_submodule(name.removesuffix(".weight"))
            for name in self._inside(block)
            if (layer := self._sources[name].removesuffix(".weight")) in self.weights.linears
        }

    def outer_linears(self) -> dict[str, nn.Linear]:
        """Likewise, outside the blocks: a head, unless it is tied to the embeddings."""
        holders = self.holders(None).items()
        return {n: x for x, n in holders if n in self.weights.linears and isinstance(x, nn.Linear)}

    def holders(self, block: int | None) -> dict[nn.Module, str]:
        """The stored name of each module with tensors of its own, in a block or outside them."""
        uses = Counter(self._sources.values())
        return {
            self.module.get_submodule(name.rpartition(".")[0]): stored.rpartition(".")[0]
            for name in (self._outside if block is None else self._inside(block))
            if uses[stored := self._sources[name]] == 1
        }

    def parents(self, block: int) -> dict[str, nn.Module]:
        """The modules of a block that hold its layers, by their stored names."""
        return {
            self._sources[name].rsplit(".", 2)[0]: self.module.get_submodule(name.rsplit(".", 2)[0])
            for name in self._inside(block)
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

        def as_decoder(input_ids: Tensor, **_: Any) -> BaseModelOutputWithPast:
            hidden = self.module.get_submodule(self._table)(input_ids)
            return BaseModelOutputWithPast(stand_in(0, hidden))

        try:
            for number, block in enumerate(self.blocks):
                block.forward = as_decoder if self.is_one_block else partial(stand_in, number)
            return self.language_model(input_ids=tokens.to(self.device), use_cache=False).logits
        finally:
            for block in self.blocks:
                del block.forward

    def run_block(self, number: int, /, *args: Any, **kwargs: Any) -> Any:
        """The block's own `forward`, even while it has a stand-in."""
        block = self.blocks[number]
        if self.is_one_block:
            return type(block).forward(block, inputs_embeds=args[0], use_cache=False)[0]
        return type(block).forward(block, *args, **kwargs)

    def _inside(self, block: int) -> list[str]:
        start, table = f"{self.block_name(block)}.", f"{self._table}."
        return [n for n in self._sources if n.startswith(start) and not n.startswith(table)]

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


@dataclass
class Batch:
    tokens: Tensor  # [windows, length]
    hidden: Tensor  # the next block's input, on the CPU
    calls: list[tuple[tuple, dict[str, Any]]]  # each block's other arguments
    passed: dict[int | str, Tensor] = field(default_factory=dict)  # those from the last, on the CPU


class Streamer:
    """Making one reads every weight, and proves that the model's blocks give its logits."""

    def __init__(self, model: Model) -> None:
        self.model = model
        tokens = torch.arange(PROBE_TOKENS, device=model.device).unsqueeze(0)
        with blaming_the_config(model.weights):
            with suppress(StopForward):  # the blocks do not run in order
                if self._streams(tokens):
                    return
            model.use_one_block()
            with model.loaded(0):
                expected = model.language_model(input_ids=tokens, use_cache=False).logits
            if not self._streams(tokens, expected):
                raise cannot_run(model.weights, "its decoder needs more than the embeddings")

    def start(self, windows: Tensor) -> list[Batch]:
        """`windows` of tokens, brought as far as the first block."""
        return [self._start(tokens) for tokens in windows.split(BATCH_WINDOWS)]

    def output(self, block: int, batch: Batch) -> Tensor:
        """What a loaded block makes of `batch`."""
        return self._results(block, batch)[0]

    def outputs(self, block: int, batch: Batch) -> list[Tensor]:
        """That, and then the other floats that it hands on, such as values for blocks to share."""
        (hidden, *extras), (args, kwargs) = self._results(block, batch), batch.calls[block]
        stores = [dict(each) for each in (*args, *kwargs.values()) if isinstance(each, Mapping)]
        others = tree_leaves([[extras[at] for at in self._links[block].values()], stores])
        return [hidden, *(x for x in others if isinstance(x, Tensor) and x.is_floating_point())]

    def advance(self, block: int, batches: list[Batch]) -> None:
        """Take `batches` through a loaded block."""
        for batch in batches:
            hidden, *extras = self._results(block, batch)
            batch.hidden = hidden.cpu()
            batch.passed = {key: extras[at].cpu() for key, at in self._links[block].items()}

    def logits(self, batch: Batch) -> Tensor:
        """Of a batch that has passed every block."""
        hidden = batch.hidden.to(self.model.device)
        return self.model.logits(
            batch.tokens, lambda block, *_, **__: self._as_output(block, hidden)
        )

    def _results(self, block: int, batch: Batch) -> Sequence[Any]:
        (args, kwargs), device = batch.calls[block], self.model.device
        passed = {key: tensor.to(device) for key, tensor in batch.passed.items()}
        args = tuple(passed.get(at, value) for at, value in enumerate(args))
        kwargs = {name: passed.get(name, value) for name, value in kwargs.items()}
        hidden = batch.hidden.to(device, copy=True)  # a block may add to it in place
        output = self.model.run_block(block, hidden, *args, **kwargs)
        return [output] if isinstance(output, Tensor) else output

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

    def _streams(self, tokens: Tensor, expected: Tensor | None = None) -> bool:
        """Whether one block after another gives the model's logits. Drops those that it skips."""
        model, self._ran = self.model, list[int]()
        self._extras: list[tuple | None] = []  # what each block returns beside its hidden states
        # For each block, which of those the next is given, by the argument's place or name.
        self._links: list[dict[int | str, int]] = []
        with progress("Checking the model", 2 * len(model.blocks), "block") as advance:
            probed = model.logits(tokens, partial(self._probe, advance))
            if not probed.isfinite().all():
                raise cannot_run(model.weights, "its logits are not finite")
            if not self._ran:
                return False
            advance(2 * (len(model.blocks) - len(self._ran)))
            model.use_blocks(list(map(model.block_name, self._ran)))
            [batch] = self.start(tokens)
            for block in range(len(model.blocks)):
                with model.loaded(block):
                    self.advance(block, [batch])
                advance(1, model.block_name(block))
        expected = probed if expected is None else expected
        return bool((self.logits(batch) - expected).norm() <= 1e-4 * expected.norm())

    def _probe(
        self, advance: Advance, block: int, /, hidden_states: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        if self._ran and block <= self._ran[-1]:
            raise StopForward
        arguments: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
        for at, extra in enumerate(self._extras[-1] or ()) if self._ran else ():
            if isinstance(extra, Tensor):
                self._links[-1] |= {key: at for key, value in arguments if value is extra}
        with self.model.loaded(block):
            output = self.model.run_block(block, hidden_states, *args, **kwargs)
        self._extras.append(None if isinstance(output, Tensor) else tuple(output[1:]))
        self._links.append({})
        self._ran.append(block)
        advance(1, self.model.block_name(block))
        return output

    def _as_output(self, block: int, hidden: Tensor) -> Any:
        extras = self._extras[block]
        return hidden if extras is None else (hidden, *[None] * len(extras))
