"""Which stored tensor gives each of a model's own, by transformers' rules for loading."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)

from nvfp4_linear.checkpoint.experts import expert_of
from nvfp4_linear.checkpoint.names import layer_name
from nvfp4_linear.checkpoint.policy import is_tower
from weight_tools.model.weights import Weights

_CONVERTED = "converted."  # starts the name of a tensor that is made from stored ones


@dataclass
class _Conversion:
    model: Any
    converter: WeightConverter
    target: str  # the first of the tensors that it makes
    parts: dict[str, str] = field(default_factory=dict)  # the pattern that each stored one matches

    @property
    def joins_rows(self) -> bool:
        first, *rest = self.converter.operations
        return type(first) is Concatenate and first.dim == 0 and not rest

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

    Experts stay single, and so do linears that it would merge: they are numbered, under its name.
    """
    sources, conversions = _route(model, weights)
    shapes, makers = dict(weights.shapes), {}
    for target, conversion in conversions.items():
        if conversion.joins_rows and weights.linears.issuperset(map(layer_name, conversion.parts)):
            parts = enumerate(conversion.in_order())
            sources |= {f"{layer_name(target)}.{at}.weight": stored for at, stored in parts}
            continue
        for name, blank in conversion.run(lambda n: torch.empty(shapes[n], device="meta")).items():
            sources[name.removeprefix(_CONVERTED)] = name
            shapes[name], makers[name] = tuple(blank.shape), conversion

    def read(name: str) -> Tensor:
        return makers[name].run(weights.read)[name] if name in makers else weights.read(name)

    return sources, replace(weights, shapes=shapes, read=read)


def _route(model: Any, weights: Weights) -> tuple[dict[str, str], dict[str, _Conversion]]:
    transforms, state = get_model_conversion_mapping(model), model.state_dict()
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}

    def renamed(stored: str, converters: list[WeightConverter]) -> tuple[str, str | None]:
        return rename_source_key(stored, renamings, converters, model.base_model_prefix, state)

    sources: dict[str, str] = {}
    conversions: dict[str, _Conversion] = {}
    for stored in weights.shapes:
        if expert := expert_of(stored.rpartition(".")[0]):
            # The model may have a name only for a stack, as Step's do, or lack the files' prefix.
            stacks = ".experts.down_proj", ".down_proj.weight"
            found = (renamed(expert.mixture.removesuffix(".experts") + s, [])[0] for s in stacks)
            if stack := next((n for n in found if n in state and n.endswith("down_proj")), None):
                name = stack.removesuffix(".down_proj") + stored.removeprefix(expert.mixture)
                sources[name] = stored
                continue
        name, pattern = renamed(stored, [] if expert else converters)
        if pattern is None or (stored in state and name not in state):
            sources[stored if stored in state and name not in state else name] = stored
        elif name in state and not is_tower(name):
            conversion = _Conversion(model, by_pattern[pattern], name)
            conversions.setdefault(name, conversion).parts[stored] = pattern
    return sources, conversions
