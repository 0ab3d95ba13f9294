"""Give a checkpoint's tensors the one spelling that our loaders, and vLLM's FP8 methods, take.

For NVFP4 that is ModelOpt's, less the input scale: each token gets a scale of its own. A name is
enough to tell it, so weights that come without headers, as from a trainer, are translated too.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from nvfp4_linear.checkpoint.base import OUR_NAMES
from nvfp4_linear.checkpoint.compressed_tensors import CompressedTensors
from nvfp4_linear.checkpoint.layer import Parts, multiplier, part_of
from nvfp4_linear.checkpoint.names import attention_scale_names
from nvfp4_linear.checkpoint.policy import is_tower
from nvfp4_linear.checkpoint.scheme import Storage
from nvfp4_linear.format import unpack_scale_words
from nvfp4_tl.vllm import logger
from nvfp4_tl.vllm.fp8 import scales_as_loaded
from nvfp4_tl.vllm.layers import Layers

_OUR_ENDINGS = dict(zip(Parts._fields, OUR_NAMES, strict=True))
_NVFP4_ENDINGS = frozenset({*OUR_NAMES[1:], *CompressedTensors.names})


class Translator:
    def __init__(self, layers: Layers, model: nn.Module) -> None:
        self._index, self._claimed = layers.index, layers.claimed
        self._rotary_size = _mistral_head_size(model)

    def __call__(self, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        if not self._index.is_nvfp4:
            yield name, tensor
        elif name in self._index.unused:
            return
        elif ours := attention_scale_names(name):
            if tensor.numel() > 1 and name in self._index.specs:
                logger.info_once("nvfp4_tl uses the largest of the heads' attention scales")
                tensor = tensor.max()
            is_known = name.endswith((".k_scale", ".v_scale"))
            yield from ((each, tensor) for each in ([name] if is_known else ours))
        else:
            yield from self._of_layer(name, tensor)

    def _of_layer(self, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        index, (layer, part) = self._index, part_of(name)
        stored, ending = index.layers.get(layer), _OUR_ENDINGS[part]
        storage = stored.scheme.storage if stored else self._storage_by_name(name, layer)

        if storage == Storage.NVFP4:
            if part == "input_scale":
                return
            if name.endswith("_global_scale") and tensor.numel() == 1:
                tensor = multiplier(tensor, name)
            elif part == "scales" and tensor.dtype in (torch.uint32, torch.uint8):
                tensor = unpack_scale_words(tensor.contiguous()).view(torch.float8_e4m3fn)
        elif storage == Storage.FP8 and stored and layer in self._claimed:
            if part == "scales":
                ending, tensor = scales_as_loaded(index.description, stored, tensor)
        else:
            yield name, tensor
            return
        if stored and self._rotary_size and layer.endswith((".wq", ".wk")) and not is_tower(layer):
            # vLLM's Mistral reorders the rows of what is called `weight`, and of nothing else.
            if stored.parts.weight.endswith(".weight") and tensor.shape[:1] == stored.shape[:1]:
                tensor = _rotary_halves(tensor, self._rotary_size)
            layer = f"{layer[:-2]}{layer[-1]}_proj"
        yield f"{layer}.{ending}", tensor

    def _storage_by_name(self, name: str, layer: str) -> Storage:
        """For a tensor that belongs to none of the index's layers."""
        if name in self._index.specs or name.rpartition(".")[2] not in _NVFP4_ENDINGS:
            return Storage.UNQUANTIZED
        is_fp8 = self._index.description.scheme(layer).storage == Storage.FP8
        return Storage.FP8 if is_fp8 else Storage.NVFP4


def _mistral_head_size(model: nn.Module) -> int | None:
    configs = (each.config for each in model.modules() if hasattr(each, "maybe_remap_mistral"))
    return getattr(next(configs, None), "head_dim", None)


def _rotary_halves(rows: Tensor, head_size: int) -> Tensor:
    """From heads in which the two rows of each rotary pair are neighbours."""
    return rows.unflatten(0, (-1, head_size // 2, 2)).transpose(1, 2).flatten(0, 2)
