"""Which stored tensor gives each of a model's own, by transformers' rules for loading."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import Chunk, Concatenate, WeightConverter

from nvfp4_linear.checkpoint.experts import expert_of
from nvfp4_linear.checkpoint.names import layer_name
from nvfp4_linear.checkpoint.policy import is_tower
from nvfp4_linear.model.key_mapping import KeyMapping
from weight_tools.model.weights import Weights

_CONVERTED = "converted."  # starts the name of a tensor that is made from stored ones


@dataclass
class _Conversion:
    model: Any
    converter: WeightConverter
    target: str  # the first of the tensors that it makes
    parts: dict[str, str] = field(default_factory=dict)  # the pattern that each stored one matches

    def only(self, kind: type[Chunk | Concatenate]) -> bool:
        """Whether all that it does is to split, or to join, rows."""
        first, *rest = self.converter.operations
        return type(first) is kind and vars(first)["dim"] == 0 and not rest

    def in_order(self) -> list[str]:
        return sorted(self.parts, key=lambda n: self.converter.source_patterns.index(self.parts[n]))

    def run(self, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        converter = deepcopy(self.converter)
        for stored in self.in_order():
            converter.add_tensor(self.target, stored, self.parts[stored], read(stored))
        made = converter.convert(self.target, model=self.model, config=self.model.config)
        return {_CONVERTED + n: x[0] if isinstance(x, list) else x for n, x in made.items()}


def find_sources(model: Any, weights: Weights) -> tuple[dict[str, str], Weights]:
    """By the model's names; and `weights`, with the tensors that transformers makes as it loads.

    Experts stay single. Linears that it would merge or split stay as they are stored: they are
    numbered, under its names.
    """
    sources, conversions = _route(model, weights)
    shapes, makers = dict(weights.shapes), {}
    for target, conversion in conversions.items():
        layers = list(map(layer_name, conversion.parts))
        are_linears = weights.linears.issuperset(layers)
        if are_linears and conversion.only(Concatenate):
            parts = enumerate(conversion.in_order())
            sources |= {f"{layer_name(target)}.{at}.weight": stored for at, stored in parts}
            continue
        for name, blank in conversion.run(lambda n: torch.empty(shapes[n], device="meta")).items():
            own = name.removeprefix(_CONVERTED)
            if are_linears and conversion.only(Chunk) and f"{layers[0]}.bias" not in shapes:
                sources[f"{layer_name(own)}.0.weight"] = f"{layers[0]}.weight"
            else:
                sources[own], shapes[name], makers[name] = name, tuple(blank.shape), conversion

    def read(name: str) -> Tensor:
        return makers[name].run(weights.read)[name] if name in makers else weights.read(name)

    return sources, replace(weights, shapes=shapes, read=read)


def _route(model: Any, weights: Weights) -> tuple[dict[str, str], dict[str, _Conversion]]:
    mapping = KeyMapping(model)
    sources: dict[str, str] = {}
    conversions: dict[str, _Conversion] = {}
    for stored in weights.shapes:
        layer, _, kind = stored.rpartition(".")
        if (expert := expert_of(layer)) and (held := mapping.holders(expert.mixture)):
            *_, holder = (name for name in held if held[name].start <= expert.number)
            sources[f"{holder}.{expert.number - held[holder].start}.{expert.leaf}.{kind}"] = stored
            continue
        name, pattern = mapping.target(stored)
        if name is None or (expert and pattern):
            sources[mapping.renamed(stored)] = stored
        elif pattern is None:
            sources[name] = stored
        elif not is_tower(name):
            conversion = _Conversion(model, mapping.converters[pattern], name)
            conversions.setdefault(name, conversion).parts[stored] = pattern
    return sources, conversions
