"""Build a model without its weights, and find the stored tensor for each of its own.

Only classes that ship with transformers are used, whatever the model's folder offers. Every layer
that can be quantized becomes an nn.Linear.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from rich.filesize import decimal
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.pytorch_utils import Conv1D

from nvfp4_linear.checkpoint.experts import expert_of
from nvfp4_linear.checkpoint.policy import is_tower
from nvfp4_linear.errors import NVFP4Error
from weight_tools.model.architecture import OversizedError, empty_model
from weight_tools.model.weights import Weights
from weight_tools.terminal import gist

MOST_BUFFER_BYTES = 10**9
_DOWN = ("down_proj", "w2")
_GATE = ("gate_proj", "w1")


@dataclass(frozen=True)
class Skeleton:
    module: Any  # a PreTrainedModel, with its parameters on the meta device
    blocks_path: str  # of the list of decoder blocks
    sources: dict[str, str]  # the stored name of each tensor that text passes through


def cannot_run(weights: Weights, reason: str) -> NVFP4Error:
    return NVFP4Error(
        f"{weights.folder} cannot be run: {reason}. Only `quantize --method search` and `rtn`, "
        "without --keep-sensitive, work without running a model."
    )


@contextmanager
def blaming_the_config(weights: Weights) -> Iterator[None]:
    """For a model's first run. transformers checks few settings, and fails on the rest anyhow."""
    try:
        yield
    except (NVFP4Error, OSError, MemoryError, torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except Exception as error:
        reason = f"with its config.json, transformers fails ({gist(error)})"
        raise cannot_run(weights, reason) from None


def build_skeleton(weights: Weights, device: str) -> Skeleton:
    try:
        model = empty_model(weights.config, len(weights.shapes), sdpa=True)
    except OversizedError as reason:
        raise cannot_run(weights, f"its config.json {reason}") from None
    except NVFP4Error as reason:
        raise cannot_run(weights, str(reason)) from None
    if not model.can_generate() or getattr(model.config, "is_encoder_decoder", False):
        raise cannot_run(weights, f"{type(model).__name__} is not a decoder-only language model")
    with blaming_the_config(weights):
        stored_names = _stored_names(model, weights)
        for name, tensor in model.state_dict().items():  # before wrong sizes cost any memory
            shape = weights.shapes.get(stored_names.get(name, ""))
            if shape is not None and math.prod(shape) != tensor.numel() and not is_tower(name):
                raise _misfit(model, weights, stored_names[name], tensor)
        _compute_buffers(model, weights, device)
        _use_linears(model, weights, stored_names)
    model.eval().requires_grad_(False)
    for first, second in model.all_tied_weights_keys.items():
        if shared := stored_names.get(first) or stored_names.get(second):
            stored_names = {first: shared, second: shared} | stored_names

    needed = {name: tensor for name, tensor in model.state_dict().items() if not is_tower(name)}
    for name, tensor in needed.items():
        if weights.shapes.get(stored_names.get(name, "")) != tensor.shape:
            raise _misfit(model, weights, stored_names.get(name, name), tensor)
    return Skeleton(model, _blocks_path(model, weights), {n: stored_names[n] for n in needed})


def _misfit(model: Any, weights: Weights, name: str, tensor: Tensor) -> NVFP4Error:
    found = weights.shapes.get(name)
    state = "is missing" if found is None else f"is shaped {list(found)}"
    expected = f"{type(model).__name__} needs {list(tensor.shape)}"
    return cannot_run(weights, f"{name} {state}, where {expected}")


def _stored_names(model: Any, weights: Weights) -> dict[str, str]:
    """By the model's names for them. Tensors that transformers would rearrange are left out."""
    transforms, state = get_model_conversion_mapping(model), model.state_dict()
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    names = {}
    for stored in weights.shapes:
        is_expert = expert_of(stored.rpartition(".")[0])  # these stay single
        name, converter = rename_source_key(
            stored, renamings, [] if is_expert else converters, model.base_model_prefix, state
        )
        if converter is None:
            names[stored if stored in state and name not in state else name] = stored
    return names


def _use_linears(model: Any, weights: Weights, stored_names: dict[str, str]) -> None:
    modules = dict(model.named_modules())
    mixtures: dict[str, dict[int, dict[str, nn.Linear]]] = defaultdict(lambda: defaultdict(dict))
    for name, stored in stored_names.items():
        path, layer = name.removesuffix(".weight"), stored.removesuffix(".weight")
        if layer not in weights.linears:
            continue
        rows, columns = weights.shapes[stored]
        linear = nn.Linear(columns, rows, f"{layer}.bias" in weights.shapes, device="meta")
        if isinstance(modules.get(path), Conv1D):
            model.set_submodule(path, linear)
        elif expert_of(path) and path not in modules:
            mixture, number, leaf = path.rsplit(".", 2)
            mixtures[mixture][int(number)][leaf] = linear

    for path in mixtures.keys() & modules.keys():
        fused, experts = modules[path], mixtures[path]
        if not SingleExperts.can_replace(fused):
            raise cannot_run(weights, f"{type(fused).__name__} does not run its experts one by one")
        if len(experts) != len(fused.down_proj):
            counts = f"{len(experts)} experts, where config.json gives {len(fused.down_proj)}"
            raise cannot_run(weights, f"{path} has {counts}")
        in_order = [experts[number] for number in range(len(experts))]
        if any(len(expert) != 2 + fused.has_gate for expert in in_order):
            raise cannot_run(weights, f"some of the layers of {path} are missing")
        model.set_submodule(path, SingleExperts(fused, in_order))


def _compute_buffers(model: Any, weights: Weights, device: str) -> None:
    """Fill the buffers that no file holds, such as rotary frequencies."""
    stored = model.state_dict()
    buffers = {n: x for n, x in model.named_buffers(remove_duplicate=False) if n not in stored}
    if (size := sum(buffer.nbytes for buffer in buffers.values())) > MOST_BUFFER_BYTES:
        excess = f"{decimal(size)} of buffers, above the limit of {decimal(MOST_BUFFER_BYTES)}"
        raise cannot_run(weights, f"its config.json asks for {excess}")
    for name, buffer in buffers.items():
        path, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(path), leaf, torch.zeros_like(buffer, device=device))
    model.initialize_weights()


def _blocks_path(model: Any, weights: Weights) -> str:
    sizes = {
        path: sum(parameter.numel() for parameter in module.parameters())
        for path, module in model.named_modules()
        if isinstance(module, nn.ModuleList) and not is_tower(path)
    }
    if not sizes:
        raise cannot_run(weights, "it has no list of decoder blocks")
    return max(sizes, key=sizes.__getitem__)


class SingleExperts(nn.ModuleList):
    """Ordinary linear layers, which can be watched and changed one by one.

    Stands in for `fused`, a module in which transformers holds experts as 3-D tensors.
    """

    def __init__(self, fused: Any, experts: Sequence[Mapping[str, nn.Linear]]) -> None:
        super().__init__(map(nn.ModuleDict, experts))
        self._interleaved = not fused.is_concatenated
        self._activate = fused._apply_gate if fused.has_gate else fused.act_fn.forward

    @staticmethod
    def can_replace(module: nn.Module) -> bool:
        """Whether `module` follows transformers' common interface for experts, and adds nothing."""
        return hasattr(module, "has_gate") and not getattr(module, "has_post_expert_norm", False)

    def forward(self, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        output = torch.zeros_like(hidden)
        for number in top_k_index.unique().tolist():
            tokens, ranks = torch.where(top_k_index == number)
            answer = self._run(self[number], hidden[tokens]) * top_k_weights[tokens, ranks, None]
            output.index_add_(0, tokens, answer.to(output.dtype))
        return output

    def _run(self, expert: nn.Module, x: Tensor) -> Tensor:
        layers = sorted(expert.named_children(), key=lambda n: (n[0] in _DOWN, n[0] not in _GATE))
        *gate_and_up, down = (layer for _, layer in layers)
        parts = torch.stack([layer(x) for layer in gate_and_up], dim=2 if self._interleaved else 1)
        return down(self._activate(parts.flatten(1)))
