"""Which stored tensor gives each of a model's own, by transformers' rules for loading."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nvfp4_linear.checkpoint.experts import expert_of
from nvfp4_linear.checkpoint.names import layer_name
from nvfp4_linear.checkpoint.policy import is_tower
from nvfp4_linear.model.key_mapping import Conversion, KeyMapping
from weight_tools.model.weights import Weights

_CONVERTED = "converted."  # starts the name of a tensor that is made from stored ones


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
        if are_linears and _only(conversion, "Concatenate"):
            parts = enumerate(conversion.in_order())
            sources |= {f"{layer_name(target)}.{at}.weight": stored for at, stored in parts}
            continue
        is_split = are_linears and _only(conversion, "Chunk", "Split")
        for own, blank in conversion.run(lambda n: torch.empty(shapes[n], device="meta")).items():
            name = _CONVERTED + own
            if is_split and f"{layers[0]}.bias" not in shapes:
                sources[f"{layer_name(own)}.0.weight"] = f"{layers[0]}.weight"
            else:
                sources[own], shapes[name], makers[name] = name, tuple(blank.shape), conversion

    def read(name: str) -> Tensor:
        if name not in makers:
            return weights.read(name)
        return makers[name].run(weights.read)[name.removeprefix(_CONVERTED)]

    return sources, replace(weights, shapes=shapes, read=read)


def _only(conversion: Conversion, *kinds: str) -> bool:
    """Whether all that it does is to split, or to join, rows. Not all kinds need exist."""
    first, *rest = conversion.converter.operations
    return type(first).__name__ in kinds and vars(first)["dim"] == 0 and not rest


def _route(model: Any, weights: Weights) -> tuple[dict[str, str], dict[str, Conversion]]:
    mapping, sources, converted = KeyMapping(model), {}, []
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
            converted.append(stored)
    return sources, mapping.conversions(converted)
