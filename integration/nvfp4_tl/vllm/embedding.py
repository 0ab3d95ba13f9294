"""Embeddings, or a head that must be in floats, that are stored in NVFP4 and dequantized."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nvfp4_linear.checkpoint.headers import Spec
from nvfp4_linear.checkpoint.layer import part_of
from nvfp4_linear.checkpoint.names import is_head, is_token_table
from nvfp4_linear.checkpoint.scheme import Storage
from nvfp4_linear.weight import STORED_NAMES
from nvfp4_tl.vllm.layers import Layers
from nvfp4_tl.vllm.loader import Loader
from nvfp4_tl.vllm.shard import Shard
from nvfp4_tl.vllm_internals import (
    PROCESSED,
    QuantizeMethodBase,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
    get_current_vllm_config,
    is_weights_pre_processed,
    replace_parameter,
)


class DequantizedEmbeddingMethod(QuantizeMethodBase):
    supports_pre_processed_weights = True

    def __init__(self, loader: Loader, name: str) -> None:
        self.loader = loader
        self.name = name
        self.is_dummy = get_current_vllm_config().load_config.load_format == "dummy"

    def create_weights(
        self,
        layer: VocabParallelEmbedding,
        columns: int,
        widths: list[int],
        *sizes: int,
        weight_loader: Callable[..., None],
        **attributes: Any,
    ) -> None:
        layer.register_parameter("bias", None)  # the loader looks for one
        self.loader.attach(layer, Shard.of(layer, [self.name], widths, columns), weight_loader)

    def process_weights_after_loading(self, layer: VocabParallelEmbedding) -> None:
        if getattr(layer, PROCESSED, False) or is_weights_pre_processed():
            return
        weight = self.loader.finish(layer, self.is_dummy)
        replace_parameter(layer, "weight", weight.to_floats(layer.params_dtype))
        replace_parameter(layer, "weight_scale", weight.scales.new_empty(0))
        setattr(layer, PROCESSED, True)

    def as_loaded(self, layer: VocabParallelEmbedding) -> dict[str, None]:
        """It is saved as plain floats."""
        return dict.fromkeys(STORED_NAMES[1:])

    def embedding(self, layer: VocabParallelEmbedding, ids: Tensor) -> Tensor:
        return torch.nn.functional.embedding(ids, layer.weight)

    def apply(self, layer: VocabParallelEmbedding, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """Some models use their embeddings as the output head."""
        return torch.nn.functional.linear(x, layer.weight, bias)


class DequantizedHeadMethod(DequantizedEmbeddingMethod, UnquantizedEmbeddingMethod):
    """By this base vLLM knows that it may read the head's `weight` itself."""


def with_float_tables(
    layers: Layers, weights: Iterable[tuple[str, Tensor]], dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    """Many models build their embeddings or head without asking for a method. They get floats."""
    tables = {
        name: layer
        for name, layer in layers.index.layers.items()
        if (is_token_table(name) or is_head(name)) and name not in layers.claimed
        if layer.scheme.storage == Storage.NVFP4
    }
    held: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in weights:
        table = tables.get(part_of(name)[0])
        is_floats = tensor.ndim == 2 and Spec.of(tensor).is_wide_float  # as a trainer sends it
        if table is None or name not in table.parts or is_floats:
            yield name, tensor
        elif name != table.parts.input_scale:
            held[table.name][name] = tensor.clone()  # a loader may reuse its buffer
            if len(held[table.name]) == len(STORED_NAMES):
                weight = table.nvfp4(partial(_take, held.pop(table.name)))
                yield f"{table.name}.weight", weight.to_floats(dtype)


def _take(tensors: dict[str, Tensor], name: str, _: int | None = None) -> Tensor:
    return tensors[name]
