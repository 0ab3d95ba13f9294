"""Our own format. docs/format.md states it."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from nvfp4_linear.checkpoint.base import Contents, Format, kv_cache_kind
from nvfp4_linear.checkpoint.config import QUANT_METHOD, CheckpointConfig
from nvfp4_linear.checkpoint.layer import Layer
from nvfp4_linear.checkpoint.scheme import UNQUANTIZED, W4A16, Scheme, Storage
from nvfp4_linear.format import padded_columns
from nvfp4_linear.precision import precision_of, searches
from nvfp4_linear.weight import NVFP4Weight


class Native(Format):
    """The config does not say which layers have an input scale, so it calls them all W4A16."""

    name = QUANT_METHOD

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__({})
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

    def may_quantize_inputs(self, layer: str) -> bool:
        return self.config.activations != "a16"

    def allows(self, layer: Layer) -> bool:
        return layer.parts[:3] == tuple(f"{layer.name}.{name}" for name in self.names[:3])

    @classmethod
    def can_hold(cls, scheme: Scheme) -> bool:
        return scheme.storage == Storage.NVFP4

    @classmethod
    def quantization_config(cls, contents: Contents) -> dict[str, Any]:
        padded = {layer: k for layer, k in contents.in_features.items() if k != padded_columns(k)}
        setting = contents.activations
        settings = {
            "ignore": list(contents.ignore),
            "activations": setting and precision_of(setting),
            "fp4_scales": "search" if setting and searches(setting) else None,
            "in_features": padded or None,
            "kv_cache_scheme": contents.kv_cache_scheme,
        }
        return CheckpointConfig.model_validate(settings).to_json()

    @classmethod
    def stored_weight(cls, weight: NVFP4Weight) -> dict[str, Tensor]:
        return weight.to_stored()
