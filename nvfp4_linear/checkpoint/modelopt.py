"""NVIDIA ModelOpt's format. Its names and scales are ours, but its rows are not padded.

Its settings are in config.json, in hf_quant_config.json (alone, up to ModelOpt 0.29), or in both.
"""

import fnmatch
import glob
import itertools
import re
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field

from nvfp4_linear.checkpoint.base import FP8_KV_CACHE, Contents, Format, kv_cache_kind, producer
from nvfp4_linear.checkpoint.expressions import refuse_long_patterns
from nvfp4_linear.checkpoint.headers import LONGEST_NAME
from nvfp4_linear.checkpoint.names import spellings
from nvfp4_linear.checkpoint.scheme import (
    MXFP4,
    MXFP8,
    UNQUANTIZED,
    W4A4,
    W4A16,
    WHOLE,
    Scheme,
    Storage,
)
from nvfp4_linear.checkpoint.validation import IN_CONFIG, Section, located, unsupported, validated
from nvfp4_linear.format import BLOCK

SETTINGS_FILE = "hf_quant_config.json"
MIXED = "MIXED_PRECISION"
ALGORITHMS = {
    "NVFP4": W4A4,
    "W4A16_NVFP4": W4A16,
    "FP8": Scheme(Storage.FP8, "static"),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme(Storage.FP8, "dynamic", (1, WHOLE)),
    "FP8_PB_WO": Scheme(Storage.FP8, "dynamic", (128, 128)),
    "MXFP8": MXFP8,
}
_ALGORITHM_OF = {scheme: algorithm for algorithm, scheme in ALGORITHMS.items()}
_READ = ALGORITHMS | {"FP8_BLOCK_SCALES": ALGORITHMS["FP8_PB_WO"], "MXFP4": MXFP4}
# Whose layout we write. hf_quant_config.json names no method, so engines test this name there.
_LAYOUT = {"name": "modelopt", "version": "0.49.0"}


class _Recipe(Section):
    quant_algo: str
    group_size: int | None = None
    # Each of these changes what the stored weights mean.
    pre_quant_scale: Literal[False] | None = None
    has_zero_point: Literal[False] | None = None
    weight_scale_encoding: None = None

    def scheme(self, where: str) -> Scheme:
        if (scheme := _READ.get(self.quant_algo.upper())) is None:
            raise unsupported(f"{where}.quant_algo", self.quant_algo, " or ".join(_READ))
        if scheme.storage == Storage.NVFP4 and self.group_size not in (None, BLOCK):
            raise unsupported(f"{where}.group_size", self.group_size, str(BLOCK))
        return scheme


class _Group(Section):
    input_activations: dict[str, Any] | None = None


class _Settings(_Recipe):
    ignore: list[str] | None = None
    exclude_modules: list[str] | None = None
    quantized_layers: dict[str, _Recipe] = Field(default_factory=dict)
    config_groups: dict[str, _Group] = Field(default_factory=dict)
    kv_cache_quant_algo: str | None = None
    kv_cache_scheme: dict[str, Any] | str | None = None


class ModelOpt(Format):
    """Takes a `quantization_config`, or the content of hf_quant_config.json."""

    name = "modelopt"

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        where = f"{SETTINGS_FILE}: quantization" if "quantization" in config else IN_CONFIG
        settings = validated(_Settings, config.get("quantization", dict(config)), where)
        self._listed: dict[str, Scheme] = {}
        self._default = UNQUANTIZED
        if settings.quant_algo.upper() == MIXED:
            for layer, recipe in settings.quantized_layers.items():
                self._listed[layer] = recipe.scheme(f"{where}.quantized_layers.{layer}")
        else:
            self._default = settings.scheme(where)
            inputs = [group.input_activations for group in settings.config_groups.values()]
            if self._default == W4A4 and inputs and not any(inputs):
                self._default = W4A16  # as it was written before it had a name
        self.schemes = frozenset(self._listed.values() or [self._default]) - {UNQUANTIZED}
        self.kv_cache = kv_cache_kind(settings.kv_cache_quant_algo or settings.kv_cache_scheme)

        patterns = settings.ignore or settings.exclude_modules or []
        self._ignored = frozenset(patterns)
        globs = [pattern for pattern in patterns if not set("*?[").isdisjoint(pattern)]
        if len(longest := max(globs, key=len, default="")) > LONGEST_NAME:
            raise unsupported(f"{where}'s glob", longest, f"at most {LONGEST_NAME} characters")
        with located(where):
            refuse_long_patterns(globs)
        self._globs = [re.compile(fnmatch.translate(pattern)) for pattern in globs]

    def scheme(self, layer: str) -> Scheme:
        names = spellings(layer)
        if any(map(self._is_ignored, names)):
            return UNQUANTIZED
        # A mixture of experts is listed once, under the module that holds its experts.
        holders = (run for name in names for run in _runs(name, from_start=True))
        return next((self._listed[run] for run in holders if run in self._listed), self._default)

    def _is_ignored(self, layer: str) -> bool:
        """A glob matches the whole name. A plain name may be any run of its dotted parts."""
        is_named = not self._ignored.isdisjoint(_runs(layer))
        return is_named or any(pattern.match(layer) for pattern in self._globs)

    @classmethod
    def can_hold(cls, scheme: Scheme) -> bool:
        return scheme in _ALGORITHM_OF

    @classmethod
    def fp8_scale_shape(cls, scheme: Scheme, grid: tuple[int, ...]) -> tuple[int, ...]:
        shapes = {(WHOLE, WHOLE): (), (1, WHOLE): grid[:1], MXFP8.tile: grid}
        return shapes.get(scheme.tile, (grid[0], 1, grid[1], 1))

    @classmethod
    def quantization_config(cls, contents: Contents) -> dict[str, Any]:
        settings = _settings(contents)
        settings["ignore"] = settings.pop("exclude_modules")
        if settings.pop("kv_cache_quant_algo"):
            settings["kv_cache_scheme"] = FP8_KV_CACHE
        groups = {
            f"group_{number}": _group(scheme) | {"targets": targets}
            for number, (scheme, targets) in enumerate(contents.targets().items())
        }
        return {
            "quant_method": cls.name,
            "producer": producer(),
            "config_groups": groups,
        } | settings

    @classmethod
    def other_files(cls, contents: Contents) -> dict[str, dict[str, Any]]:
        maker = _LAYOUT | {"written_by": producer()}
        return {SETTINGS_FILE: {"producer": maker, "quantization": _settings(contents)}}


def _runs(layer: str, from_start: bool = False) -> list[str]:
    """The runs of whole dotted parts in a name; of those with one start, the longest first."""
    parts = layer.split(".")
    spans = itertools.product([0] if from_start else range(len(parts)), range(len(parts), 0, -1))
    return [".".join(parts[start:end]) for start, end in spans if start < end]


def _settings(contents: Contents) -> dict[str, Any]:
    """The `quantization` of hf_quant_config.json."""
    recipes = {layer: _recipe(scheme) for layer, scheme in contents.schemes.items()}
    if len(set(contents.schemes.values())) == 1:
        settings = next(iter(recipes.values()))
    else:
        settings = {"quant_algo": MIXED, "quantized_layers": recipes}
    return settings | {
        "kv_cache_quant_algo": "FP8" if contents.has_kv_scales else None,
        "exclude_modules": [glob.escape(layer) for layer in contents.ignore],
    }


def _recipe(scheme: Scheme) -> dict[str, Any]:
    size = {"group_size": BLOCK} if scheme.storage == Storage.NVFP4 else {}
    return {"quant_algo": _ALGORITHM_OF[scheme], **size}


def _group(scheme: Scheme) -> dict[str, Any]:
    """ModelOpt's summary of a scheme, in the style of compressed-tensors."""
    size = {"num_bits": 4, "group_size": BLOCK} if scheme.storage == Storage.NVFP4 else {}
    weights = {"dynamic": False, "num_bits": 8, "type": "float", **size}
    inputs = weights | {"dynamic": scheme.activations == "dynamic"}
    return {"weights": weights} | (
        {} if scheme.activations == "unchanged" else {"input_activations": inputs}
    )
