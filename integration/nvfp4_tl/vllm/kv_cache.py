"""A checkpoint's `k_scale` and `v_scale`, for use with an FP8 KV cache."""

import math
from collections.abc import Callable

from torch import Tensor, nn

from nvfp4_linear.checkpoint.layer import REMEDY
from nvfp4_linear.errors import NVFP4Error
from nvfp4_tl.vllm_internals import BaseKVCacheMethod, is_quantized_kv_cache


def uses_kv_scales(layer: nn.Module) -> bool:
    """Whether `layer` is attention with a cache that takes scales. E5M2 has the range without."""
    cache_dtype = getattr(layer, "kv_cache_dtype", "auto")
    return is_quantized_kv_cache(cache_dtype) and cache_dtype != "fp8_e5m2"


class NVFP4KVCacheMethod(BaseKVCacheMethod):
    """vLLM's handling, less its guesses: it takes a bad scale as 1 and a lone one for both."""

    def create_weights(self, layer: nn.Module) -> None:
        super().create_weights(layer)
        for kind in ("k_scale", "v_scale"):
            scale = getattr(layer, kind)
            scale.data = scale.data.float()
            scale.dummy_weight_value = 1.0
            scale.weight_loader = _checked_loader(f"The {kind} of {layer.layer_name}")

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        absent = [kind for kind in ("k_scale", "v_scale") if getattr(layer, kind) < 0]
        if len(absent) == 1:
            raise NVFP4Error(
                f"The checkpoint lacks the {absent[0]} of {layer.layer_name}; expected both "
                f"k_scale and v_scale, or neither. {REMEDY}"
            )
        super().process_weights_after_loading(layer)


def _checked_loader(name: str) -> Callable[[Tensor, Tensor], None]:
    def weight_loader(param: Tensor, loaded_weight: Tensor) -> None:
        if loaded_weight.numel() != 1 or not 0 < float(loaded_weight) < math.inf:
            raise NVFP4Error(
                f"{name} is {loaded_weight}; expected one finite, positive number. {REMEDY}"
            )
        param.data.copy_(loaded_weight.reshape(()))

    return weight_loader
