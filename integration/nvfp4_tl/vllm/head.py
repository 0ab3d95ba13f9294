"""An output head that keeps its floats, and has an NVFP4 copy of them.

That is how a head that is tied to the embeddings is quantized, and how any head gets a shortlist.
"""

from types import MethodType
from typing import Any

from torch import Tensor

from nvfp4_linear import fused_ops, ops
from nvfp4_linear.backends import choose_backend
from nvfp4_linear.quantize import absmax, global_scale_for, quantize
from nvfp4_linear.weight import STORED_NAMES
from nvfp4_tl.vllm.settings import Settings
from nvfp4_tl.vllm_internals import (
    LinearMethodBase,
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    envs,
    refill_derived,
    tensor_model_parallel_all_gather,
)

_COPIES = [f"nvfp4_{name}" for name in STORED_NAMES]
# With more, the multiply is bound by arithmetic, and the float head is as fast as two passes.
MOST_SHORTLISTED_TOKENS = 128


class CopiedHeadMethod(LinearMethodBase):
    """The head's `weight` stays in floats, and may be the embeddings' own."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.floats = settings, UnquantizedEmbeddingMethod()
        self.batch_invariant = bool(envs.VLLM_BATCH_INVARIANT)

    def create_weights(self, layer: ParallelLMHead, *sizes: Any, **attributes: Any) -> None:
        self.floats.create_weights(layer, *sizes, **attributes)
        # A reload has no tensor for a tied one, so it skips the method's hook, but not the layer's.
        layer.process_weights_after_loading = MethodType(_copy_floats, layer)

    def apply(self, layer: ParallelLMHead, x: Tensor, bias: Tensor | None = None) -> Tensor:
        is_large = x.shape[:-1].numel() > MOST_SHORTLISTED_TOKENS and not self.batch_invariant
        if self.settings.has_shortlist and is_large:
            return self.floats.apply(layer, x, bias)
        prepared = (getattr(layer, name) for name in _COPIES)
        settings = layer.nvfp4_backend, self.batch_invariant, self.settings.activations
        logits = ops.linear(x, *prepared, bias, layer.num_embeddings_per_partition, *settings)
        if self.settings.has_shortlist:
            rows = (tensor.reshape(-1, tensor.shape[-1]) for tensor in (logits, x))
            fused_ops.rescore(*rows, layer.weight, bias, layer.nvfp4_backend)
        return logits


def _copy_floats(layer: ParallelLMHead) -> None:
    floats, settings = layer.weight.data, layer.quant_method.settings
    largest = absmax(floats, f"{layer.prefix}.weight")
    if layer.tp_size > 1:
        largest = tensor_model_parallel_all_gather(largest.reshape(1)).max()
    choice = choose_backend(floats.device, settings.backend, settings.activations, floats.dtype)
    weight = quantize(floats, global_scale=global_scale_for(largest))
    prepared = choice.backend.prepare_for(weight, settings.activations)
    for name, tensor in zip(_COPIES, prepared, strict=True):
        refill_derived(layer, name, tensor)
    layer.nvfp4_backend = choice.backend.name
    if settings.has_shortlist:  # so that its kernels are loaded and checked before any request
        layer.quant_method.apply(layer, floats[:1])
