"""An NVFP4 copy of the embeddings, for an output head that is tied to them."""

from types import MethodType
from typing import Any

from torch import Tensor
from vllm import envs
from vllm.distributed import tensor_model_parallel_all_gather
from vllm.model_executor.layers.linear import LinearMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
)
from vllm.model_executor.utils import refill_derived

from nvfp4_linear import ops
from nvfp4_linear.backends import choose_backend
from nvfp4_linear.quantize import absmax, global_scale_for, quantize
from nvfp4_linear.weight import STORED_NAMES
from nvfp4_tl.vllm.settings import Settings

_COPIES = [f"nvfp4_{name}" for name in STORED_NAMES]


class TiedHeadMethod(LinearMethodBase):
    """The head's `weight` stays the embeddings' own, in floats."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.batch_invariant = bool(envs.VLLM_BATCH_INVARIANT)

    def create_weights(self, layer: ParallelLMHead, *sizes: Any, **attributes: Any) -> None:
        UnquantizedEmbeddingMethod().create_weights(layer, *sizes, **attributes)
        # A reload has no tensor for this layer, so it skips the method's hook, but not the layer's.
        layer.process_weights_after_loading = MethodType(_copy_embeddings, layer)

    def apply(self, layer: ParallelLMHead, x: Tensor, bias: Tensor | None = None) -> Tensor:
        prepared = (getattr(layer, name) for name in _COPIES)
        settings = layer.nvfp4_backend, self.batch_invariant, self.settings.activations
        return ops.linear(x, *prepared, bias, layer.num_embeddings_per_partition, *settings)


def _copy_embeddings(layer: ParallelLMHead) -> None:
    floats, settings = layer.weight.data, layer.quant_method.settings
    largest = absmax(floats, f"{layer.prefix}.weight")
    if layer.tp_size > 1:
        largest = tensor_model_parallel_all_gather(largest.reshape(1)).max()
    choice = choose_backend(floats.device, settings.backend, settings.activations, floats.dtype)
    prepared = choice.backend.prepare(quantize(floats, global_scale=global_scale_for(largest)))
    for name, tensor in zip(_COPIES, prepared, strict=True):
        refill_derived(layer, name, tensor)
    layer.nvfp4_backend = choice.backend.name
