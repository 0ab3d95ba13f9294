"""How each of the model's layers is stored, by the checkpoint's config and its headers."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch

from nvfp4_linear.checkpoint.base import FP8_INPUT_SCALE, FP8_SCALE, FP8_WEIGHT, Format
from nvfp4_linear.checkpoint.experts import Layout, expert_of, find_layouts, split_stack
from nvfp4_linear.checkpoint.headers import Spec
from nvfp4_linear.checkpoint.modelopt import ALGORITHMS, ModelOpt
from nvfp4_linear.checkpoint.names import is_head_or_router, is_tower
from nvfp4_linear.checkpoint.scheme import UNQUANTIZED, W4A4, W4A16, Scheme, Storage
from nvfp4_linear.errors import NVFP4Error
from nvfp4_tl.vllm import REMEDY
from nvfp4_tl.vllm.checks import lacking

_WEIGHTS = ("weight", "weight_packed")
_SCALES = ("weight_scale", "weight_scale_2", "weight_global_scale")
# For the models that fuse these without saying so in `packed_modules_mapping`.
_USUALLY_FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
}


class Mixture(NamedTuple):
    """How the checkpoint holds one layer's routed experts."""

    name: str  # ends in "experts"
    scheme: Scheme
    is_numbered: bool = False  # gate, up and down are called w1, w3 and w2
    layouts: Mapping[str, Layout] = {}  # of its stacks, if it has any


class Layers:
    """`form` is None for a model that is quantized as it loads.

    A config's globs and patterns are written for the checkpoint's names, which vLLM changes. So
    vLLM's names are traced back, and the rules are applied as they stand.
    """

    def __init__(
        self, config: Mapping[str, Any], form: Format | None, stored: Mapping[str, Spec]
    ) -> None:
        self.layouts = find_layouts(config, stored)
        tensors: dict[str, Spec] = {}
        for name, spec in stored.items():
            views = split_stack(name, spec, self.layouts)
            tensors |= {single: view.spec(spec) for single, view in views.items()} or {name: spec}
        self.form, self.tensors = form, tensors
        self.quantized: set[str] = set()
        self.stored: set[str] = set()
        self.claimed: set[str] = set()  # those that a quantized method of the model will load
        for name, spec in tensors.items():
            layer, _, kind = name.rpartition(".")
            if kind in _SCALES or (kind in _WEIGHTS and spec.is_narrow):
                self.quantized.add(layer)
            if kind in _SCALES or kind in _WEIGHTS:
                self.stored.add(layer)
        known = self.stored.union(form.named_layers() if form else ())
        self._origins = {layer: layer for layer in sorted(known)}  # by vLLM's name
        self._has_quantized_tower = any(map(is_tower, self.quantized))
        self._is_calibrated = form is not None and any(
            f"{layer}.{form.names.input_scale}" in tensors
            for layer in self.quantized
            if form.scheme(layer).storage == Storage.NVFP4
        )

    def rename(self, vllm_name: Callable[[str], str]) -> None:
        self._origins = {vllm_name(name): origin for name, origin in self._origins.items()}
        vars(self).pop("_experts", None)

    def sources(self, prefix: str, packed_modules: Mapping[str, Sequence[str]]) -> list[str]:
        """The checkpoint's layers that are loaded into `prefix`: for `qkv_proj`, its q, k and v."""
        if prefix in self._origins:
            return [self._origins[prefix]]
        parent, dot, leaf = prefix.rpartition(".")
        usual = [parent + dot + part for part in _USUALLY_FUSED.get(leaf, [leaf])]
        names = usual if usual[0] in self._origins else [prefix]
        if leaf in packed_modules:
            names = [parent + dot + part for part in packed_modules[leaf]]
        return [self._origins.get(name, name) for name in names]

    def scheme(self, sources: Sequence[str]) -> Scheme:
        """Of layers that vLLM runs as one matrix, or as the experts of one mixture."""
        sources = [layer for layer in sources if layer in self.stored] or sources
        schemes = {layer: self._scheme(layer) for layer in sources}
        distinct = set(schemes.values())
        if distinct == {W4A4, W4A16}:  # the weights are alike
            return W4A4
        if len(distinct) > 1:
            examples = {scheme: layer for layer, scheme in reversed(schemes.items())}
            found = ", ".join(f"{x} is {s}" for x, s in schemes.items() if x == examples[s])
            raise NVFP4Error(
                f"{found}, but vLLM runs them together. Quantize the model again, treating them "
                "all alike."
            )
        return distinct.pop()

    def has_tensor(self, sources: Sequence[str], kind: str) -> bool:
        return any(f"{layer}.{kind}" in self.tensors for layer in sources)

    def mixture(self, prefix: str, first_leaf: str, count: int) -> Mixture:
        """The `count` experts that vLLM calls `prefix`. `first_leaf` is its name for a gate."""
        layers = self._experts.get(prefix)
        if layers is None:  # the headers are unread, or the model renames them on its own
            has_none = self.form and self.tensors and not any(map(expert_of, self.quantized))
            scheme = UNQUANTIZED if has_none else self._scheme(f"{prefix}.0.{first_leaf}")
            return Mixture(prefix, scheme)
        name = layers[0].rsplit(".", 2)[0]
        is_numbered = any(layer.endswith(".w2") for layer in layers)
        if (scheme := self.scheme(layers)) == UNQUANTIZED:
            self._check_singles(name, layers, count)
        else:
            self.claimed.update(layers)
        layouts = {parent: each for parent, each in self.layouts.items() if each.mixture == name}
        return Mixture(name, scheme, is_numbered, layouts)

    def _check_singles(self, mixture: str, layers: Sequence[str], count: int) -> None:
        """vLLM would leave a missing expert's weights unset."""
        leaves = sorted({layer.rpartition(".")[2] for layer in layers if layer in self.stored})
        expected = (f"{mixture}.{expert}.{leaf}" for expert in range(count) for leaf in leaves)
        if missing := [f"{layer}.weight" for layer in expected if layer not in self.stored]:
            raise lacking(missing)

    @cached_property
    def _experts(self) -> dict[str, list[str]]:
        """The checkpoint's layers of each mixture, by vLLM's name for the mixture."""
        mixtures: dict[str, list[str]] = {}
        for name, origin in self._origins.items():
            if expert := expert_of(name):
                mixtures.setdefault(expert.mixture, []).append(origin)
        return mixtures

    def _scheme(self, layer: str) -> Scheme:
        if self.form is None:
            return UNQUANTIZED if is_head_or_router(layer) or is_tower(layer) else W4A16
        if layer in self.quantized:
            scheme = self.form.scheme(layer)
            self._check_tensors(self.form, layer, scheme)
            return scheme
        # Configs often fail to list what they left alone: routers, towers and draft layers.
        is_plain_tower = self.tensors and is_tower(layer) and not self._has_quantized_tower
        if layer in self.stored or is_head_or_router(layer) or is_plain_tower:
            return UNQUANTIZED
        return self.form.scheme(layer)

    def _check_tensors(self, form: Format, layer: str, scheme: Scheme) -> None:
        """Check what no loader of ours will: vLLM's own convert or overlook a wrong tensor."""
        if scheme == UNQUANTIZED:
            raise NVFP4Error(
                f"The config leaves {layer} alone, but the checkpoint holds it quantized. Take it "
                "off the ignore list, or quantize the model again."
            )
        # Calibration may never reach an expert, which is then left without an input scale.
        is_calibrated = self._is_calibrated and not expert_of(layer)
        kinds = [form.names.input_scale] if scheme == W4A4 and is_calibrated else []
        is_tiled = isinstance(form, ModelOpt) and scheme == ALGORITHMS["FP8_PB_WO"]
        if is_tiled_expert := is_tiled and expert_of(layer):
            kinds = [FP8_WEIGHT]
        elif scheme.storage == Storage.FP8:
            kinds = [FP8_WEIGHT, FP8_SCALE] + [FP8_INPUT_SCALE] * (scheme.activations == "static")
        names = [f"{layer}.{kind}" for kind in kinds]
        if missing := [name for name in names if name not in self.tensors]:
            raise lacking(missing)
        weight = f"{layer}.{FP8_WEIGHT}"
        if (
            scheme.storage == Storage.FP8
            and (found := self.tensors[weight]).dtype != torch.float8_e4m3fn
        ):
            raise NVFP4Error(
                f"{weight} is {found}; expected E4M3, as the config says {scheme}. {REMEDY}"
            )
        if is_tiled_expert:
            self._check_tile_scales(layer, scheme)

    def _check_tile_scales(self, expert: str, scheme: Scheme) -> None:
        """vLLM loads those of ModelOpt's FP8 experts only under the name that DeepSeek uses."""
        name = f"{expert}.weight_scale_inv"
        if name not in self.tensors and self.has_tensor([expert], FP8_SCALE):
            raise NVFP4Error(
                f"{expert} has its tiles' scales in {FP8_SCALE}, where vLLM does not look for an "
                "expert's. Use `weight_tools convert --format compressed-tensors`."
            )
        if name not in self.tensors:
            raise lacking([name])
        sizes = zip(self.tensors[f"{expert}.{FP8_WEIGHT}"].shape, scheme.tile, strict=False)
        grid = [-(-size // side) for size, side in sizes]
        if (shape := list(self.tensors[name].shape)) != grid:
            raise NVFP4Error(f"{name} is {shape}; expected {grid}, for {scheme}. {REMEDY}")
