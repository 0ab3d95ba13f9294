"""What a quantized checkpoint holds, and how far it is from its original."""

import math
from dataclasses import dataclass

from torch import Tensor

from nvfp4_linear.checkpoint.experts import released_name
from nvfp4_linear.checkpoint.names import spellings
from nvfp4_linear.checkpoint.policy import by_reason
from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.quantize import absmax
from weight_tools.model.checkpoint import Checkpoint
from weight_tools.model.faults import check_headers
from weight_tools.model.original import Original, OriginalConfig
from weight_tools.storage.source import Source
from weight_tools.terminal import progress


@dataclass(frozen=True)
class Layer:
    name: str
    scheme: str
    shape: tuple[int, ...]
    error: float | None  # |quantized - original| / |original|, if an original was given


@dataclass(frozen=True)
class Summary:
    path: str
    format: str
    bytes: int  # of the weight files
    weights: int
    bits_per_weight: float  # over all tensors
    quantized_layers: int
    quantized_weights: int
    bits_per_quantized_weight: float  # scales and padding included
    kv_cache: str | None
    left_alone: dict[str, list[str]]  # layers, by kind
    weight_error: float | None
    layers: list[Layer]


def summarize(path: str, original: str | None = None) -> Summary:
    checkpoint = Checkpoint.open(Source.find(path), needs_values=original is not None)
    check_headers(checkpoint)
    specs, layers = checkpoint.listing.specs, checkpoint.layers
    quantized = sum(math.prod(layer.shape) for layer in layers.values())
    quantized_bytes = sum(specs[name].nbytes for x in layers.values() for name in x.parts if name)
    weights = quantized + sum(specs[name].numel for name in checkpoint.index.plain)
    sums = _squared_errors(checkpoint, Source.find(original)) if original is not None else {}
    errors = {layer: _relative(*pair) for layer, pair in sums.items()}
    return Summary(
        path=path,
        format=checkpoint.format.name,
        bytes=checkpoint.listing.nbytes,
        weights=weights,
        bits_per_weight=8 * sum(spec.nbytes for spec in specs.values()) / max(weights, 1),
        quantized_layers=len(layers),
        quantized_weights=quantized,
        bits_per_quantized_weight=8 * quantized_bytes / max(quantized, 1),
        kv_cache=checkpoint.index.description.kv_cache,
        left_alone=by_reason(checkpoint.left_alone),
        weight_error=_relative(*map(sum, zip(*sums.values(), strict=True))) if sums else None,
        layers=[Layer(n, str(x.scheme), x.shape, errors.get(n)) for n, x in layers.items()],
    )


def _relative(error: float, total: float) -> float:
    """Against a matrix of zeros, any error counts as the whole."""
    return math.sqrt(error / total) if total else float(error > 0)


def _squared_errors(checkpoint: Checkpoint, source: Source) -> dict[str, tuple[float, float]]:
    """For each layer, the sums of squares of its error and of its original."""
    config, reader = OriginalConfig(source.folder, source.config_file), source.reader()
    original = Original.from_stored(config, reader.specs)
    names = {
        layer: _counterpart(checkpoint, layer, original, source) for layer in checkpoint.layers
    }
    sums = {}
    with progress("Comparing", len(names), "layer") as advance:
        for layer, name in names.items():
            described = f"{name} in {source.folder}"
            sums[layer] = _compare(checkpoint, layer, original.read(reader, name), described)
            advance(1, layer)
    return sums


def _counterpart(checkpoint: Checkpoint, layer: str, original: Original, source: Source) -> str:
    """The original's name for a layer's weight."""
    shape = checkpoint.layers[layer].shape
    layers = *spellings(layer), released_name(checkpoint.config, layer)
    layers += f"model.{layer}", layer.removeprefix("model.")
    for name in (f"{spelling}.weight" for spelling in layers):
        if original.has(name) and original.shape(name) == shape:
            return name
    raise NVFP4Error(
        f"{source.folder} has no {layer}.weight shaped {list(shape)}. Give the "
        "model that this checkpoint was made from."
    )


def _compare(checkpoint: Checkpoint, layer: str, matrix: Tensor, name: str) -> tuple[float, float]:
    absmax(matrix, name)
    error = total = 0.0
    for rows, values in checkpoint.slices(layer):
        error += float(values.sub_(matrix[rows]).double().square().sum())
        total += float(matrix[rows].double().square().sum())
    return error, total
