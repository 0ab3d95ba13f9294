"""Our own format. docs/format.md states it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from nvfp4_linear.checkpoint.base import FP8_KV_CACHE, Contents, Format, kv_cache_kind
from nvfp4_linear.checkpoint.config import QUANT_METHOD, CheckpointConfig
from nvfp4_linear.checkpoint.scheme import UNQUANTIZED, W4A16, Scheme, Storage
from nvfp4_linear.format import padded_columns
from nvfp4_linear.weight import NVFP4Weight


class Native(Format):
    """The config does not say which layers have an input scale, so it calls them all W4A16."""

    name = QUANT_METHOD
    scales_dtype = torch.uint32

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.config = CheckpointConfig.from_json(config)
        self.schemes = frozenset({W4A16})
        self.kv_cache = kv_cache_kind(self.config.kv_cache_scheme)
        self._ignored = frozenset(self.config.ignore)

    def scheme(self, layer: str) -> Scheme:
        return UNQUANTIZED if layer in self._ignored else W4A16

    def in_features(self, layer: str) -> int | None:
        return (self.config.in_features or {}).get(layer)

    def named_layers(self) -> frozenset[str]:
        return self._ignored.union(self.config.in_features or ())

    @classmethod
    def stored_columns(cls, in_features: int) -> int:
        return padded_columns(in_features)

    @classmethod
    def can_hold(cls, scheme: Scheme) -> bool:
        return scheme.storage != Storage.FP8

    @classmethod
    def quantization_config(cls, contents: Contents) -> dict[str, Any]:
        padded = {layer: k for layer, k in contents.in_features.items() if k != padded_columns(k)}
        settings = {
            "ignore": list(contents.ignore),
            "activations": contents.activations,
            "in_features": padded or None,
            "kv_cache_scheme": FP8_KV_CACHE if contents.has_kv_scales else None,
        }
        return CheckpointConfig.model_validate(settings).to_json()

    @classmethod
    def stored_weight(cls, weight: NVFP4Weight) -> dict[str, Tensor]:
        return weight.to_stored()
