"""Build a model without its weights, and find the stored tensor for each of its own.

Only classes that ship with transformers are used, whatever the model's folder offers. Every layer
that can be quantized becomes an nn.Linear.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from rich.filesize import decimal
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.pytorch_utils import Conv1D

from nvfp4_linear.checkpoint.experts import expert_of
from nvfp4_linear.checkpoint.policy import is_tower
from nvfp4_linear.errors import NVFP4Error
from weight_tools.calibration.single_layers import MergedLinears, SingleExperts
from weight_tools.calibration.sources import find_sources
from weight_tools.model.architecture import OversizedError, empty_model
from weight_tools.model.weights import Weights
from weight_tools.terminal import gist

MOST_BUFFER_BYTES = 10**9
_TOWER_TOKENS = re.compile(r"\bembed_(vision|audio)\.")  # Gemma 3n runs these on any text
_MISTRALS = (
    "transformers does not read Mistral's own layout. Give a folder with config.json and "
    "model*.safetensors: fetch those too, or make them with its convert_mistral_weights_to_hf.py"
)


@dataclass(frozen=True)
class Skeleton:
    module: Any  # a PreTrainedModel, with its parameters on the meta device
    weights: Weights  # with the tensors that transformers makes from stored ones
    table_path: str  # of the tokens' embeddings
    blocks_path: str  # of the list of decoder blocks
    sources: dict[str, str]  # the stored name of each tensor that text passes through
    has_head: bool  # if not, the embeddings stand in for one


def cannot_run(weights: Weights, reason: str) -> NVFP4Error:
    return NVFP4Error(
        f"{weights.folder} cannot be run: {reason}. Only `quantize --method search` and `rtn` work "
        "without running a model, and not with --activations fp4, --kv-cache or --keep-sensitive."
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
    model = _language_model(weights)
    with blaming_the_config(weights):
        sources, weights = find_sources(model, weights)
        for name, tensor in model.state_dict().items():  # before wrong sizes cost any memory
            shape = weights.shapes.get(sources.get(name, ""))
            if shape is not None and math.prod(shape) != tensor.numel() and not is_tower(name):
                raise _misfit(model, weights, sources[name], tensor)
        _compute_buffers(model, weights, device)
        _use_linears(model, weights, sources)
        paths = {module: path for path, module in model.named_modules()}
        table, head = paths[model.get_input_embeddings()], paths.get(model.get_output_embeddings())
    model.eval().requires_grad_(False)
    for first, second in model.all_tied_weights_keys.items():
        if shared := sources.get(first) or sources.get(second):
            sources = {first: shared, second: shared} | sources
    # Saved as the base model, or as another class that has no use for a head.
    is_bare = f"{table.partition('.')[2]}.weight" in weights.shapes
    is_bare |= type(model).__name__ not in weights.config["architectures"]
    lacks_head = is_bare and f"{head}.weight" not in sources and f"{table}.weight" in sources
    if lacks_head:
        sources[f"{head}.weight"] = sources[f"{table}.weight"]

    needed = {
        name: tensor
        for name, tensor in model.state_dict().items()
        if not is_tower(name) or (name in sources and _TOWER_TOKENS.search(name))
    }
    for name, tensor in needed.items():
        if weights.shapes.get(sources.get(name, "")) != tensor.shape:
            raise _misfit(model, weights, sources.get(name, name), tensor)
    for name, parameter in model.named_parameters():
        if name not in needed:  # a model takes its first parameter's device for its own
            torch.utils.swap_tensors(parameter, nn.Parameter(torch.empty(0, device=device), False))
    blocks = _blocks_path(model, weights, table.rpartition(".")[0])
    return Skeleton(model, weights, table, blocks, {n: sources[n] for n in needed}, not lacks_head)


def _language_model(weights: Weights) -> Any:
    """A decoder that was saved without its head is built with one."""
    if "tok_embeddings.weight" in weights.shapes and "architectures" not in weights.config:
        raise cannot_run(weights, _MISTRALS)
    try:
        model = empty_model(weights.config, len(weights.shapes), sdpa=True)
        whole = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model.config.model_type)
        if not model.can_generate() and whole and getattr(model.config, "is_decoder", True):
            config = {**weights.config, "architectures": [whole]}
            model = empty_model(config, len(weights.shapes), sdpa=True)
    except OversizedError as reason:
        raise cannot_run(weights, f"its config.json {reason}") from None
    except NVFP4Error as reason:
        raise cannot_run(weights, str(reason)) from None
    if not model.can_generate() or getattr(model.config, "is_encoder_decoder", False):
        raise cannot_run(weights, f"{type(model).__name__} is not a decoder-only language model")
    if hasattr(model.config, "canvas_length"):
        raise cannot_run(weights, "it denoises a canvas, and does not predict each next token")
    return model


def _misfit(model: Any, weights: Weights, name: str, tensor: Tensor) -> NVFP4Error:
    found = weights.shapes.get(name)
    state = "is missing" if found is None else f"is shaped {list(found)}"
    expected = f"{type(model).__name__} needs {list(tensor.shape)}"
    return cannot_run(weights, f"{name} {state}, where {expected}")


def _use_linears(model: Any, weights: Weights, sources: dict[str, str]) -> None:
    modules = dict(model.named_modules())
    mixtures: dict[str, dict[int, dict[str, nn.Linear]]] = defaultdict(lambda: defaultdict(dict))
    merged: dict[str, MergedLinears] = defaultdict(MergedLinears)
    split: dict[str, tuple[nn.Linear, int]] = {}  # each such layer, and the rows given out so far
    for name, stored in sources.items():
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
        elif isinstance(modules.get(parent := path.rpartition(".")[0]), nn.Linear):
            if (share := modules[parent].out_features) < rows:
                linear, start = split.get(layer, (linear, 0))
                merged[parent].rows = slice(start, start + share)
                split[layer] = linear, start + share
            model.set_submodule(parent, merged[parent].append(linear))

    for path in mixtures.keys() & modules.keys():
        fused, experts = modules[path], mixtures[path]
        if not SingleExperts.can_replace(fused):
            raise cannot_run(weights, f"{type(fused).__name__} does not run its experts one by one")
        if len(experts) != len(fused.down_proj):
            counts = f"{len(experts)} experts, where config.json gives {len(fused.down_proj)}"
            raise cannot_run(weights, f"{path} has {counts}")
        in_order = [experts[number] for number in range(len(experts))]
        if any(len(expert) != 2 + getattr(fused, "has_gate", True) for expert in in_order):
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


def _blocks_path(model: Any, weights: Weights, decoder: str) -> str:
    """The largest list of modules; beside the embeddings, if there is one."""
    sizes = {
        path: (path.startswith(decoder), sum(each.numel() for each in module.parameters()))
        for path, module in model.named_modules()
        if isinstance(module, nn.ModuleList) and not is_tower(path)
    }
    if not sizes:
        raise cannot_run(weights, "it has no list of decoder blocks")
    return max(sizes, key=sizes.__getitem__)
