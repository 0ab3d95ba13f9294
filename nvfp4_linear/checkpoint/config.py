"""The `quantization_config` of config.json."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, PositiveInt

from nvfp4_linear.checkpoint.validation import Section, validated
from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.precision import with_search

QUANT_METHOD = "nvfp4_tl"
FORMAT_VERSION = 1


class CheckpointConfig(Section):
    """Format version 1. Keys that other tools add are passed over."""

    quant_method: Literal["nvfp4_tl"] = "nvfp4_tl"
    format_version: Literal[1] = 1
    ignore: list[str] = Field(default_factory=list)  # exact names of the linears left alone
    activations: Literal["auto", "a16", "fp8", "fp4"] | None = None
    fp4_scales: Literal["search"] | None = None  # of activations
    in_features: dict[str, PositiveInt] | None = None  # the true K of each padded layer
    kv_cache_scheme: dict[str, Any] | None = None

    @classmethod
    def from_json(cls, config: Mapping[str, Any]) -> Self:
        version = config.get("format_version")
        if type(version) is not int or version != FORMAT_VERSION:
            newer = type(version) is int and version > FORMAT_VERSION
            raise NVFP4Error(
                f"config.json: quantization_config.format_version is {version!r}; this release "
                f"reads version {FORMAT_VERSION}. "
                + ("Upgrade nvfp4-tl." if newer else "Quantize the model again.")
            )
        return validated(cls, dict(config))

    @property
    def setting(self) -> str | None:
        """The default for a layer's `activations`."""
        return with_search(self.activations or "auto") if self.fp4_scales else self.activations

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True)
