"""Which of a checkpoint's tensors form which layer, in which format, and what is left over.

Every tensor is accounted for. It is part of a quantized layer, an attention scale, a scale that
changes nothing, or a plain tensor; or else it is a fault, which names it. Names, types and shapes
decide. The config only breaks ties: the size of an FP8 tile, the true width of a padded layer, and
whether activations are meant to be quantized.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from nvfp4_linear.checkpoint.base import Description
from nvfp4_linear.checkpoint.experts import GATE_UP, View, expert_of, find_layouts, split_stack
from nvfp4_linear.checkpoint.headers import LONGEST_NAME, Spec
from nvfp4_linear.checkpoint.layer import (
    FP8_DTYPES,
    REMEDY,
    Layer,
    Parts,
    misfit,
    part_of,
    recognize,
)
from nvfp4_linear.checkpoint.names import attention_scale_names, in_block_order
from nvfp4_linear.checkpoint.native import Native
from nvfp4_linear.checkpoint.policy import Role, find_roles, is_draft
from nvfp4_linear.checkpoint.scheme import MXFP8, W4A4, W4A16, WHOLE, Scheme, Storage, Tile
from nvfp4_linear.checkpoint.settings import setting
from nvfp4_linear.errors import NVFP4Error

_ONLY_IN_NVFP4 = ("weight_scale_2", "weight_global_scale", "weight.scale2")
# A model's own parameter may be called `scale`, but never one of these.
_ONLY_IF_QUANTIZED = re.compile(r"(weight_(packed|scale\w*|global_scale)|qscale_weight)$")
# Bounds on activations, a stack's shape before packing, and the zeros of a symmetric cache.
_UNUSED = re.compile(r"\.(input_scale_ub|input_amax|original_shape|[qkv]_zero_point)$")
# What other methods need to decode a layer. Dropping one would change what the layer computes.
_FOREIGN = re.compile(
    r"(qweight|qzeros|_zero_point|g_idx|pre_quant_scale|\._amax|[kv]_proj\.[kv]_bias"
    r"|weight_scale_(?!2$|inv$)\w+)$"
)


class Index:
    """Built from headers alone. Nothing else may be trusted unless `faults` is empty.

    In an NVFP4 checkpoint, quantized stacks of experts are listed as single experts, and `views`
    tells where each of their tensors lies. A model that is yet to be quantized keeps its stacks.
    """

    def __init__(
        self, config: Mapping[str, Any], description: Description, stored: Mapping[str, Spec]
    ) -> None:
        if len(longest := max(stored, key=len, default="")) > LONGEST_NAME:
            raise NVFP4Error(
                f"The name {longest[:60]}... has {len(longest):,} characters, above the limit of "
                f"{LONGEST_NAME}. {REMEDY}"
            )
        self.config, self.description = config, description
        self.is_nvfp4 = description.lists_nvfp4 or any(n.endswith(_ONLY_IN_NVFP4) for n in stored)
        self.layouts = find_layouts(config, stored)
        self.faults: dict[str, NVFP4Error] = {}  # by layer, or by tensor
        self.views: dict[str, View] = {}
        self.specs = self._split_stacks(stored) if self.is_nvfp4 else dict(stored)
        self.layers: dict[str, Layer] = {}  # those that are quantized
        self.attention_scales: dict[str, str] = {}  # from our name for each to its stored one
        self.unused: set[str] = set()
        self.plain: list[str] = []  # floats, biases included, and buffers of any type
        self._sort_tensors()
        self._settle_activations()
        self._check_attention_scales()

    def check(self) -> None:
        """Raise the first fault."""
        for fault in self.faults.values():
            raise fault

    def read(self, read_stored: Callable[[str, int | None], Tensor], name: str) -> Tensor:
        """A tensor of `specs`, given a way to read a stored tensor, or one index of it."""
        view = self.views.get(name, View(name))
        return view.cut(read_stored(view.tensor, view.expert)).contiguous()

    @cached_property
    def as_floats(self) -> dict[str, Spec]:
        """The model's own tensors. A quantized layer counts as its [out, in] weight."""
        weights = {f"{n}.weight": Spec(torch.float32, x.shape) for n, x in self.layers.items()}
        return {name: self.specs[name] for name in self.plain} | weights

    @cached_property
    def roles(self) -> dict[str, Role]:
        return find_roles(self.config, self.as_floats)

    @property
    def activations(self) -> str | None:
        """The default setting: it rounds no input of a layer that its maker left weight-only.

        A draft head has no say: calibration never reaches it, and it cannot change the output.
        """
        if isinstance(self.description, Native):
            return self.description.config.setting
        layers = [name for name in self.layers if not is_draft(self.config, name)] or self.layers
        weight_only = (name for name in layers if self.layers[name].scheme == W4A16)
        return "a16" if any(self.roles.get(n) != Role.EMBEDDING for n in weight_only) else None

    def _split_stacks(self, stored: Mapping[str, Spec]) -> dict[str, Spec]:
        quantized = {parent: x for parent, x in self.layouts.items() if x.is_quantized}
        specs = dict(stored)
        for name, spec in stored.items():
            views = split_stack(name, spec, quantized)
            if twice := min((single for single in views if single in specs), default=None):
                self.faults[name] = NVFP4Error(f"{name} holds a second {twice}. {REMEDY}")
            if views:
                del specs[name]
                specs |= {single: view.spec(spec) for single, view in views.items()}
                self.views |= views
        return specs

    def _sort_tensors(self) -> None:
        groups: dict[str, list[str]] = defaultdict(list)
        attention: dict[str, str] = {}
        for name in in_block_order(self.specs):
            if _UNUSED.search(name):
                self.unused.add(name)
            elif _FOREIGN.search(name):
                self.faults[name] = _unknown(name, self.specs[name])
            elif ours := attention_scale_names(name):
                attention |= dict.fromkeys(ours, name)
            else:
                groups[part_of(name)[0]].append(name)
        quantized = {layer for layer, its in groups.items() if any(map(self._is_quantized, its))}
        self._has_scales = any(len(groups[layer]) > 1 for layer in quantized)
        if is_quantized := self.is_nvfp4 or bool(quantized):
            self.attention_scales = attention
        else:
            self.plain += dict.fromkeys(attention.values())
        for layer, its in groups.items():
            parent, _, leaf = layer.rpartition(".")
            if layer in quantized:
                try:
                    self.layers[layer] = self._layer(layer, its)
                except NVFP4Error as fault:
                    self.faults[layer] = fault
            elif parent in quantized and leaf != "bias" and f"{layer}.weight" not in its:
                self.faults[its[0]] = _unknown(its[0], self.specs[its[0]])
            else:  # calibration may leave an input scale on a layer that then stays in floats
                is_calibrated = is_quantized and f"{layer}.weight" in its
                unused = {n for n in its if is_calibrated and part_of(n)[1] == "input_scale"}
                self.unused |= unused
                self.plain += [name for name in its if name not in unused]

    def _is_quantized(self, name: str) -> bool:
        """Whether this tensor is a sign of it. A layer that lacks others is then still found."""
        spec = self.specs[name]
        if _ONLY_IF_QUANTIZED.search(name):
            return True
        if not spec.dtype.is_floating_point:  # unlike a mask, or a table of tokens
            return name.endswith((".weight", "_proj", "_blocks", "_scales"))
        # Where a whole model was cast to FP8, so were its norms.
        return spec.is_narrow and (self.is_nvfp4 or len(spec.shape) in (2, 3))

    def _layer(self, name: str, tensors: list[str]) -> Layer:
        found: dict[str, str] = {}
        for tensor in tensors:
            if (first := found.setdefault(part_of(tensor)[1], tensor)) != tensor:
                raise NVFP4Error(f"{name} has both {first} and {tensor}; expected one. {REMEDY}")
        is_packed = found.get("global_scale", "").endswith("_global_scale")
        parts = Parts(**{"weight": f"{name}.weight{'_packed' * is_packed}"} | found)
        tiles = [] if parts.global_scale else self._tiles(name, parts)
        layer = recognize(name, parts, self.specs, tiles, self.description.in_features(name))

        if not parts.scales and (self.is_nvfp4 or self._has_scales or self.description.is_given):
            raise NVFP4Error(
                f"{parts.weight} is FP8, but has no scales: {name}.weight_scale is missing. "
                + REMEDY
            )
        if self.is_nvfp4:
            self._check_beside_nvfp4(layer)
        return layer

    def _tiles(self, name: str, parts: Parts) -> list[Tile]:
        """Two scales for an expert of a stack of gates and ups are one for each."""
        parent, _, stack = name.rpartition(".")
        weight, scales = self.specs.get(parts.weight), self.specs.get(parts.scales or "")
        layout = self.layouts.get(parent) if stack in GATE_UP else None
        is_halved = layout and not layout.transposed and stack not in layout.interleaved
        if is_halved and weight and scales and scales.shape[1:] == (2,) and len(weight.shape) == 3:
            return [(weight.shape[1] // 2, WHOLE)]
        return self.description.tiles_of(name)

    def _check_beside_nvfp4(self, layer: Layer) -> None:
        """Refuse what cannot be served as it is, though it could be quantized anew."""
        name, spec = layer.parts.weight, self.specs[layer.parts.weight]
        if len(layer.shape) != 2 or spec.dtype in FP8_DTYPES[1:]:
            raise misfit(name, spec, "one matrix, or experts in a known layout, in E4M3 or 4 bits")
        if not self.description.allows(layer):
            raise misfit(name, spec, "NVFP4 under the names of the format that config.json gives")
        scale = self.specs.get(layer.parts.global_scale or "")
        if scale and scale.dtype != torch.float32 and isinstance(self.description, Native):
            raise misfit(str(layer.parts.global_scale), scale, "one float32")
        view, tile_rows = self.views.get(name), layer.scheme.tile[0]
        if view and view.rows and tile_rows > 1 and (view.rows.step or view.rows.start % tile_rows):
            raise NVFP4Error(f"{view.tensor} has scales that its gates and ups share. {REMEDY}")
        scale = self.specs.get(layer.parts.input_scale or "")
        if scale and (not scale.is_wide_float or scale.numel != 1):
            raise misfit(str(layer.parts.input_scale), scale, "one float")
        bias = self.specs.get(f"{layer.name}.bias")
        if bias and (not bias.is_wide_float or bias.shape != layer.shape[:1]):
            raise misfit(f"{layer.name}.bias", bias, f"{layer.shape[0]} floats")

    def _settle_activations(self) -> None:
        """Calibration may never reach an expert, which is then left without an input scale."""
        units: dict[str, list[Layer]] = defaultdict(list)
        for name, layer in self.layers.items():
            units[expert.mixture if (expert := expert_of(name)) else name].append(layer)
        calibrated = {x.scheme.storage for x in self.layers.values() if x.parts.input_scale}
        for unit in units.values():
            first, has_scale = unit[0], [layer.parts.input_scale is not None for layer in unit]
            stated = self.description.scheme(first.name)
            is_static = any(has_scale) and self.description.may_quantize_inputs(first.name)
            for layer in unit:
                if layer.scheme.storage != Storage.NVFP4:
                    self.layers[layer.name] = self._with_activations(layer, stated, all(has_scale))
                elif is_static:
                    self.layers[layer.name] = replace(layer, scheme=W4A4)
            needs_scale = stated.activations == "static" and stated.storage == first.scheme.storage
            is_expected = needs_scale and self.is_nvfp4 and stated.storage in calibrated
            if is_expected and not any(has_scale) and not expert_of(first.name):
                name = f"{first.name}.input{'_global' * first.is_packed}_scale"
                self.faults[first.name] = misfit(name, None, "one float")

    def _with_activations(self, layer: Layer, stated: Scheme, is_calibrated: bool) -> Layer:
        """For FP8 and MXFP4, whose input scale is of use only if activations are static."""
        scheme = layer.scheme
        if scheme.storage == Storage.FP8 and scheme != MXFP8:
            if stated.storage == Storage.FP8 and stated.activations != "static":
                scheme = replace(scheme, activations=stated.activations)
            else:
                scheme = replace(scheme, activations="static" if is_calibrated else "dynamic")
        if scheme.activations == "static" or layer.parts.input_scale is None:
            return replace(layer, scheme=scheme)
        self.unused.add(layer.parts.input_scale)
        return replace(layer, scheme=scheme, parts=layer.parts._replace(input_scale=None))

    def _check_attention_scales(self) -> None:
        cache = self.description.kv_cache
        for ours, name in self.attention_scales.items():
            spec, kind = self.specs[name], "key_value" if "_proj." in ours else "attention"
            heads = setting(self.config, f"num_{kind}_heads", "num_attention_heads")
            is_by_head = spec.shape[1:] == (1, 1) or spec.numel == heads
            is_by_head |= cache not in (None, "FP8")
            if not spec.is_wide_float or not (spec.numel == 1 or (is_by_head and spec.numel)):
                self.faults[name] = misfit(name, spec, "one float, or one for each head")
            attention, _, ending = ours.rpartition(".")[0].rpartition(".")
            twin = {"k_proj": "v", "v_proj": "k"}.get(ending) if cache and self.is_nvfp4 else None
            if twin and f"{attention}.{twin}_proj.{twin}_scale" not in self.attention_scales:
                other = attention + re.sub(r"\b[kv]_", f"{twin}_", name.removeprefix(attention))
                self.faults[other] = misfit(other, None, f"a float, to go with {name}")


def _unknown(name: str, spec: Spec) -> NVFP4Error:
    return NVFP4Error(
        f"{name} is no part of an NVFP4, MXFP4 or FP8 matrix as this release reads them; it is "
        f"{spec}. Use this checkpoint with its own tools, or quantize the original model."
    )
