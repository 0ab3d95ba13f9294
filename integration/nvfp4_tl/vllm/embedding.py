"""Embeddings, or a head that must be in floats, that are stored in NVFP4 and dequantized."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nvfp4_linear.weight import STORED_NAMES, row_spans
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

_CHUNK_WEIGHTS = 1 << 24  # in float32 at a time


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
        shape = weight.out_features, weight.in_features
        table = weight.codes.new_empty(shape, dtype=layer.params_dtype)
        for span in row_spans(*shape, _CHUNK_WEIGHTS):
            table[span] = weight.rows(span).dequantize()
        replace_parameter(layer, "weight", table)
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
