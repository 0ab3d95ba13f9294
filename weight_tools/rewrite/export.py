"""What every new checkpoint needs: its config, its copied tensors, and a format that holds it."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from nvfp4_linear.checkpoint.base import Contents, Format
from nvfp4_linear.checkpoint.headers import Spec
from nvfp4_linear.checkpoint.layer import checked_scales
from nvfp4_linear.checkpoint.modelopt import ModelOpt
from nvfp4_linear.checkpoint.names import is_kv_scale
from nvfp4_linear.checkpoint.native import Native
from nvfp4_linear.checkpoint.policy import Role, is_tower
from nvfp4_linear.checkpoint.scheme import Scheme, Storage
from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.format import BLOCK
from weight_tools.model.settings import unquantized
from weight_tools.storage.job import Step, Write
from weight_tools.storage.reader import Listing, Reader, checked_pieces

ROTARY_ORDER = "in Mistral's layout, engines take its rows in another order in compressed-tensors"


def obstacle(target: type[Format], scheme: Scheme, columns: int, role: Role | None) -> str | None:
    """Why `target` cannot hold a layer, if it cannot."""
    if not target.can_hold(scheme):
        holds_some = target is not Native and scheme.storage == Storage.FP8
        return f"it is {scheme}" + " with scales of another kind" * holds_some
    if target is Native:
        return None
    if role == Role.EMBEDDING:
        return "embeddings, and a head that is tied to them, are not quantized in it"
    if role == Role.CONV1D:
        return "it is a Conv1D, which that format's loaders do not know"
    if scheme.storage == Storage.NVFP4 and columns % BLOCK:
        return f"its {columns} columns are not a multiple of {BLOCK}"
    return None


def has_rotary_pairs(source: Listing, layer: str) -> bool:
    """Whether ROTARY_ORDER applies to this layer, if it is NVFP4."""
    return layer.endswith((".wq", ".wk")) and not is_tower(layer) and source.is_mistral


def cannot_hold(target: type[Format], obstacles: Mapping[str, str], remedy: str) -> NVFP4Error:
    (layer, reason), *rest = obstacles.items()
    more = f" (nor {len(rest)} more layers)" if rest else ""
    return NVFP4Error(f"The {target.name} format cannot hold {layer}{more}: {reason}. {remedy}")


def copy_step(name: str, spec: Spec) -> Step:
    """Copy a tensor, in the type of `spec`."""

    def run(reader: Reader, write: Write) -> None:
        for piece in checked_pieces(reader, name):
            write(name, piece.to(spec.dtype))

    return Step({name: spec}, run)


def constant_step(name: str, values: torch.Tensor) -> Step:
    return Step({name: Spec.of(values)}, lambda _, write: write(name, values))


class AttentionScales:
    """A source's, on their way to `target`. As in vLLM, a lone scale serves both K and V.

    `calibrated` K and V scales, by our names for them, replace the source's.
    """

    def __init__(
        self,
        target: type[Format],
        stored: Mapping[str, str],
        source: Listing,
        calibrated: Mapping[str, float] | None = None,
    ) -> None:
        if calibrated:
            stored = {n: x for n, x in stored.items() if not is_kv_scale(n)}
        self._target, self._stored, self._calibrated = target, dict(stored), calibrated or {}
        for ours, name in stored.items():
            for own, twin in (
                ("k_proj.k_scale", "v_proj.v_scale"),
                ("v_proj.v_scale", "k_proj.k_scale"),
            ):
                if ours.endswith(own):
                    self._stored.setdefault(ours.removesuffix(own) + twin, name)
        self._heads = {name: source.specs[name].numel for name in stored.values()}
        if target is ModelOpt and (by_head := [n for n, heads in self._heads.items() if heads > 1]):
            obstacles = dict.fromkeys(by_head, "it has a scale for each head")
            raise cannot_hold(target, obstacles, "Choose another --format.")
        keys = [name for ours, name in self._stored.items() if ours.endswith("k_scale")]
        self.has_kv = bool(keys or calibrated)
        self.is_by_head = any(self._heads[name] > 1 for name in keys)

    def steps(self) -> list[Step]:
        steps = []
        for ours, name in self._stored.items():
            new_name, heads = self._target.stored_attention_name(ours), self._heads[name]
            spec = Spec(torch.float32, (heads, 1, 1) if heads > 1 else self._target.scalar_shape)
            steps.append(Step({new_name: spec}, partial(_copy_scales, name, new_name)))
        for ours, scale in self._calibrated.items():
            values = torch.full(self._target.scalar_shape, scale, dtype=torch.float32)
            steps.append(constant_step(self._target.stored_attention_name(ours), values))
        return steps


def _copy_scales(name: str, new_name: str, reader: Reader, write: Write) -> None:
    write(new_name, checked_scales(reader.read(name), name))


def new_config(
    target: type[Format], config: Mapping[str, Any], contents: Contents
) -> dict[str, Any]:
    return unquantized(config) | {"quantization_config": target.quantization_config(contents)}
