"""Where each layer lies in the tensors of a model that does not store it as [out, in] alone.

A Conv1D is transposed. Fused experts are stacked in 3-D tensors, with gate and up side by side:

    gate_up [E, 2I, H]   down [E, H, I]       or both transposed: [E, H, 2I] and [E, I, H]

Shapes tell which. They cannot tell whether gate and up alternate, so that goes by model type.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from weight_tools.model.settings import model_type, setting
from weight_tools.storage.header import Spec

# These four hold the starts of model types.
_TRANSPOSED = ("ergo", "gpt_oss", "llama4", "qwen3_vl_moe")
_INTERLEAVED = ("gpt_oss",)
_NUMBERED_ONLY = ("deepseek_v4", "kimi_linear", "lfm2_moe", "minimax", "mixtral", "phimoe")
_ONLY_FUSED = (  # transformers loads their experts in no other form
    *_TRANSPOSED,
    *("diffusion_gemma", "gemma4", "granitemoe", "hy_v4", "lara_mini", "mistral4"),
    *("mistral_large4", "muse_spark", "qwen3_5_moe", "qwen4_exp", "zaya"),
)
_EXPERT = re.compile(r"(.*)\.experts\.(\d+)\.[^.]+")


class View(NamedTuple):
    """A layer's weight or bias, as a part of a stored tensor."""

    tensor: str
    expert: int | None = None
    transposed: bool = False
    rows: slice = slice(None)

    def cut(self, stored: Tensor) -> Tensor:
        """From the tensor, or from the expert's share of it; the memory is shared."""
        return (stored.T if self.transposed else stored)[self.rows]

    def shape(self, stored: Spec) -> tuple[int, ...]:
        shape = stored.shape if self.expert is None else stored.shape[1:]
        rows, *rest = reversed(shape) if self.transposed else shape
        return len(range(rows)[self.rows]), *rest


class _Names(NamedTuple):
    """Two fused tensors, after the name of their MoE, and the layers that each is split into."""

    first: str
    second: str
    first_layers: tuple[str, ...]
    second_layer: str


_GATE_UP = "gate_proj", "up_proj"
_USUAL = _Names(".experts.gate_up_proj", ".experts.down_proj", _GATE_UP, "down_proj")
_NUMBERED = _Names(".experts.w13", ".experts.w2", ("w1", "w3"), "w2")
_NO_GATE = _Names(".experts.up_proj", ".experts.down_proj", ("up_proj",), "down_proj")
_GRANITE = _Names(".input_linear.weight", ".output_linear.weight", _GATE_UP, "down_proj")


def moe_of(layer: str) -> str | None:
    """The mixture that a single expert's layer belongs to."""
    return match[1] if (match := _EXPERT.fullmatch(layer)) else None


def released_name(config: Mapping[str, Any], layer: str) -> str:
    """llm-compressor renames the experts' w1, w3 and w2, and transformers then misses them."""
    parent, _, leaf = layer.rpartition(".")
    numbered = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}.get(leaf)
    is_renamed = numbered and moe_of(layer) and model_type(config).startswith(_NUMBERED_ONLY)
    return f"{parent}.{numbered}" if is_renamed else layer


def split_experts(config: Mapping[str, Any], specs: Mapping[str, Spec]) -> dict[str, View]:
    """The single layers' tensors, for all fused experts whose layout is certain."""
    kind = model_type(config)
    views: dict[str, View] = {}
    is_granite = kind.startswith("granitemoe")
    for names in (_USUAL, _NUMBERED, _NO_GATE, *([_GRANITE] if is_granite else [])):
        for first in (name for name in specs if name.endswith(names.first)):
            moe = first.removesuffix(names.first)
            transposed = _is_transposed(config, specs[first], specs.get(moe + names.second), names)
            if transposed is not None:
                views |= _views(moe, names, specs, transposed, kind.startswith(_INTERLEAVED))
    return views


def fused_specs(config: Mapping[str, Any], singles: Mapping[str, Spec]) -> dict[str, Spec]:
    """The tensors that single experts must become again, in a family that needs them fused."""
    kind, fused = model_type(config), {}
    moes = {moe_of(name.removesuffix(".weight")) for name in singles} - {None}
    for moe in sorted(map(str, moes)) if kind.startswith(_ONLY_FUSED) else []:
        names = _USUAL if f"{moe}.experts.0.gate_proj.weight" in singles else _NO_GATE
        names = _GRANITE if kind.startswith("granitemoe") else names
        count = 0
        while f"{moe}.experts.{count}.{names.second_layer}.weight" in singles:
            count += 1
        for tensor, layers in _pairs(names):
            for leaf, suffix in ("weight", ""), ("bias", "_bias"):
                if spec := singles.get(f"{moe}.experts.0.{layers[0]}.{leaf}"):
                    shape = spec.shape[0] * len(layers), *spec.shape[1:]
                    shape = shape[::-1] if kind.startswith(_TRANSPOSED) else shape
                    fused[moe + tensor + suffix] = Spec(spec.dtype, (count, *shape))
    return fused


def _pairs(names: _Names) -> list[tuple[str, tuple[str, ...]]]:
    return [(names.first, names.first_layers), (names.second, (names.second_layer,))]


def _is_transposed(
    config: Mapping[str, Any], first: Spec, second: Spec | None, names: _Names
) -> bool | None:
    """None if the shapes and the model's type leave any doubt."""
    if second is None or len(first.shape) != 3 or len(second.shape) != 3:
        return None
    experts, rows, columns = second.shape
    parts, may_be = len(names.first_layers), model_type(config).startswith(_TRANSPOSED)
    is_plain = first.shape == (experts, parts * columns, rows)
    if may_be and first.shape == (experts, columns, parts * rows):
        return True
    if is_plain and (parts > 1 or rows == setting(config, "hidden_size") != columns):
        return False
    return None


def _views(
    moe: str, names: _Names, specs: Mapping[str, Spec], transposed: bool, interleaved: bool
) -> dict[str, View]:
    views = {}
    for suffix, layers in _pairs(names):
        tensor, parts = moe + suffix, len(layers)
        experts, rows = specs[tensor].shape[0], specs[tensor].shape[2 if transposed else 1]
        bias = specs.get(f"{tensor}_bias")
        if bias and bias.shape != (experts, rows):
            return {}
        for part, layer in enumerate(layers):
            side_by_side = slice(part * rows // parts, (part + 1) * rows // parts)
            span = slice(part, None, parts) if interleaved else side_by_side
            for expert in range(experts):
                name = f"{moe}.experts.{expert}.{layer}"
                views[f"{name}.weight"] = View(tensor, expert, transposed, span)
                if bias:
                    views[f"{name}.bias"] = View(f"{tensor}_bias", expert, False, span)
    return views
