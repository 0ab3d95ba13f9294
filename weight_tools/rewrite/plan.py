"""Which layers will be quantized, from their names and shapes and a budget for sensitive ones."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from nvfp4_linear.checkpoint.names import (
    IgnoreRule,
    fused_group,
    in_block_order,
    layer_name,
    unit_of,
)
from nvfp4_linear.checkpoint.policy import IGNORED, by_reason
from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.messages import first_few
from weight_tools.model.original import Original

FUSED_WITH_IGNORED = "run as one matrix with an ignored layer"
SENSITIVE = "kept by --keep-sensitive"
_UNITS = {"kb": 1e3, "mb": 1e6, "gb": 1e9, "kib": 2**10, "mib": 2**20, "gib": 2**30}


@dataclass(frozen=True)
class Plan:
    groups: list[list[str]]  # the layers to quantize; those in a group share a global scale
    left_alone: dict[str, str]  # the source's other matrices, as layers, each with the reason

    @property
    def layers(self) -> list[str]:
        return [layer for group in self.groups for layer in group]


@dataclass(frozen=True)
class Budget:
    """How much larger a checkpoint may become."""

    amount: float
    unit: str  # "%", or a key of _UNITS

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(r"(\d{1,12}(?:\.\d+)?) ?(%|[kmg]i?b)", text.strip().lower())
        if not match:
            raise NVFP4Error(
                f"--keep-sensitive {text!r} is not a size. Say how much the weights may grow, "
                "such as 5% or 200MB."
            )
        return cls(float(match[1]), match[2])

    def extra_bytes(self, size: int) -> int:
        """For weights that take `size` bytes when every layer is quantized."""
        return int(self.amount * (size / 100 if self.unit == "%" else _UNITS[self.unit]))


def make_plan(model: Original, rules: Sequence[IgnoreRule], kept: Collection[str] = ()) -> Plan:
    """`kept` are whole units, from `most_sensitive`."""
    # Each layer that could be quantized, and the source's own name for the matrix that holds it.
    holders = {
        layer_name(name): layer_name(model.views[name].tensor)
        for name in in_block_order(model.views)
        if name.endswith(".weight")
    }
    ignored = _ignored([*holders, *model.roles], rules)
    ignored |= {holder for layer, holder in holders.items() if layer in ignored}
    spared = {unit_of(layer) for layer, holder in holders.items() if holder in ignored}

    groups, quantized = defaultdict(list), set()
    for layer, holder in holders.items():
        if unit_of(layer) not in spared and layer not in kept:
            groups[fused_group(layer)].append(layer)
            quantized.add(holder)
    reasons = {h: IGNORED if h in ignored else FUSED_WITH_IGNORED for h in holders.values()}
    reasons |= {holders[layer]: SENSITIVE for layer in kept}
    left_alone = {
        layer: reasons.get(layer, role.value)
        for layer, role in model.roles.items()
        if layer not in quantized
    }
    if not groups:
        raise _nothing_to_quantize(left_alone)
    return Plan(list(groups.values()), left_alone)


def most_sensitive(harm: Mapping[str, float], cost: Mapping[str, int], budget: int) -> set[str]:
    """The layers of `cost` that spare the most harm for each byte, while `budget` bytes last.

    Layers that run together are taken together, and one such unit is always left to quantize.
    """
    units = defaultdict(list)
    for layer in cost:
        units[unit_of(layer)].append(layer)
    offers = [
        (sum(harm.get(layer, 0) for layer in unit), sum(cost[layer] for layer in unit), unit)
        for unit in units.values()
    ]
    offers.sort(key=lambda offer: offer[0] / max(offer[1], 1), reverse=True)
    kept: set[str] = set()
    for spared, price, unit in offers:
        if spared > 0 and price <= budget and len(kept) + len(unit) < len(cost):
            kept, budget = kept | set(unit), budget - price
    return kept


def _ignored(layers: Sequence[str], rules: Sequence[IgnoreRule]) -> set[str]:
    ignored = set()
    for rule in rules:
        if not (matched := set(filter(rule.matches, layers))):
            raise NVFP4Error(
                f"--ignore {rule.pattern!r} matches no layer that holds a matrix. Correct or drop "
                f"it; the layers have names like {', '.join(layers[:2])}."
            )
        ignored |= matched
    return ignored


def _nothing_to_quantize(left_alone: Mapping[str, str]) -> NVFP4Error:
    reasons = by_reason(left_alone)
    found = "; ".join(f"{reason} ({first_few(names, 1)})" for reason, names in reasons.items())
    remedy = "Ignore fewer layers." if IGNORED in reasons else "Serve this model as it is."
    return NVFP4Error(f"No layer can be quantized. Found: {found or 'no matrices'}. {remedy}")
