"""GPTQ over any module. Its blocks are found by watching it run."""

import itertools
import logging
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from nvfp4_linear.calibration.block import BlockQuantizer, global_scales
from nvfp4_linear.calibration.replay import Batch, Block, Replay, keep, restore, watched
from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.weight import NVFP4Weight

logger = logging.getLogger("nvfp4_linear")
_LISTS = nn.ModuleList, nn.Sequential
_TOLERANCE = 1e-2  # between two runs of a block, whose sums may be in bfloat16 and in any order


@torch.no_grad()
def calibrate(
    model: nn.Module, linears: Mapping[str, nn.Module], calibration: Iterable[Any]
) -> dict[str, NVFP4Weight]:
    """The weights of those of `linears` that the batches reach. The model is left as it was."""
    batches, scales = _batches(model, calibration), global_scales(linears)
    weights: dict[str, NVFP4Weight] = {}
    with _evaluating(model):
        calls = _count_calls(model, linears.values(), batches)
        reached = {name: each for name, each in linears.items() if any(c[each] for c in calls)}
        steady = [module for module in calls[0] if all(count[module] == 1 for count in calls)]
        blocks = _find_blocks(model, set(reached.values()), steady, batches[0])
        # A layer outside them may run at any time, so for it the whole model is the one block.
        for stage in blocks, [Block("the rest", model)]:
            original, quantized = ([Replay(model, b, stage) for b in batches] for _ in range(2))
            for block in stage:
                inside = set(block.module.modules())
                layers = {n: x for n, x in reached.items() if x in inside and n not in weights}
                if layers or block.module is not model:
                    logger.info("Calibrating %s", block.name)
                    with _scratch_weights(layers.values()):
                        quantizer = BlockQuantizer(block.module, layers, scales)
                        weights |= quantizer.run(original, quantized)
    return weights


def _batches(model: nn.Module, calibration: Iterable[Any]) -> list[Batch]:
    if isinstance(calibration, Tensor | Mapping | str) or not isinstance(calibration, Iterable):
        raise NVFP4Error(
            f"calibration is a {type(calibration).__name__}; expected batches, each of which is "
            "what the model's forward takes. For one batch, give [batch]."
        )
    made = (Batch.of(model, data, number) for number, data in enumerate(calibration))
    # A loader may fill one buffer again and again.
    if not (batches := list(made if isinstance(calibration, Sequence) else map(Batch.copy, made))):
        raise NVFP4Error("calibration holds no batch; give at least one.")
    return batches


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


@contextmanager
def _scratch_weights(linears: Iterable[nn.Module]) -> Iterator[None]:
    originals = {linear: linear.get_parameter("weight") for linear in linears}
    try:
        for linear, weight in originals.items():
            linear.weight = nn.Parameter(weight.clone(), requires_grad=False)
        yield
    finally:
        for linear, weight in originals.items():
            linear.weight = weight


def _count_calls(
    model: nn.Module, linears: Iterable[nn.Module], batches: list[Batch]
) -> list[Counter[nn.Module]]:
    """For each batch, how often each module runs, in the order in which they first return."""
    calls: list[Counter[nn.Module]] = []
    with ExitStack() as stack:
        for module in _holders(model, set(linears)):
            stack.enter_context(module.register_forward_hook(lambda m, *_: calls[-1].update([m])))
        for number, batch in enumerate(batches):
            calls.append(Counter())
            try:
                batch.run(model)
            except (TypeError, ValueError, AttributeError, IndexError, RuntimeError) as error:
                if isinstance(error, torch.OutOfMemoryError):
                    raise
                raise NVFP4Error(
                    f"The model fails on calibration batch {number}: {error}. A batch is forward's "
                    "one argument, a tuple of its arguments or a mapping of its keywords, on the "
                    "model's device."
                ) from error
    return calls


def _holders(model: nn.Module, linears: Collection[nn.Module]) -> set[nn.Module]:
    return {module for module in model.modules() if any(m in linears for m in module.modules())}


def _find_blocks(
    model: nn.Module, linears: Collection[nn.Module], steady: list[nn.Module], batch: Batch
) -> list[Block]:
    """Modules that run once a batch and can be replayed, in order.

    They are the members of the model's lists, and the linears outside those.
    """
    holders, is_steady = _holders(model, linears), set(steady)
    found: dict[nn.Module, tuple[str, nn.Module]] = {}  # the name and the parent of each

    def is_stack(module: nn.Module) -> bool:
        members = [m for m in module.children() if m in holders and m not in linears]
        kinds = Counter(type(member) for member in members if member in is_steady)
        has_experts = any(member not in is_steady for member in members)
        return isinstance(module, _LISTS) and not has_experts and max(kinds.values(), default=0) > 1

    def search(parent: nn.Module, prefix: str) -> None:
        for name, child in parent.named_children():
            is_member = isinstance(parent, _LISTS) and not has_stack(child, prefix + name)
            if child in is_steady and (child in linears or (is_member and child in holders)):
                found.setdefault(child, (prefix + name, parent))
            elif child in holders:
                search(child, f"{prefix}{name}.")

    def has_stack(module: nn.Module, name: str) -> bool:
        inner = module.named_modules(prefix=name)
        return any(is_stack(each) and not path.endswith("experts") for path, each in inner)

    search(model, "")
    blocks = [Block(found[module][0], module) for module in steady if module in found]
    frugal = blocks[:1] + [
        block._replace(frees=last.module)
        if found[last.module][1] is found[block.module][1]
        and isinstance(found[block.module][1], _LISTS)
        else block
        for last, block in itertools.pairwise(blocks)
    ]
    outputs: dict[nn.Module, Any] = {}
    with ExitStack() as stack:
        for block in blocks:
            stack.enter_context(watched(block.module, partial(_record, outputs, block.module)))
        batch.run(model)
    return next((each for each in (frugal, blocks) if _replays(model, batch, each, outputs)), [])


def _record(outputs: dict[nn.Module, Any], module: nn.Module, _: Any, output: Any) -> None:
    outputs[module] = keep(output)


def _replays(
    model: nn.Module, batch: Batch, blocks: list[Block], outputs: Mapping[nn.Module, Any]
) -> bool:
    """Whether each block gives its true output when those before it only hand back theirs."""
    replay = Replay(model, batch, blocks)
    for block in blocks:
        try:
            found = tree_leaves(replay.results())
        except Exception:  # the model ran well before, so it misses what a block left behind
            return False
        for ours, true in zip(found, tree_leaves(restore(outputs[block.module])), strict=False):
            if isinstance(true, Tensor) and true.is_floating_point():
                ours, true = ours.float(), true.float()
                if not (ours.shape == true.shape and ours.dist(true) <= _TOLERANCE * true.norm()):
                    return False
        replay.finish(outputs[block.module])
    return True
