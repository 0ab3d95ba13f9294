"""Where transformers' `from_pretrained` puts each stored tensor, by its own rules.

transformers is never imported here. Whoever holds one of its models has imported it already.
"""

import functools
import re
import sys
from collections.abc import Callable, Iterable
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from nvfp4_linear.checkpoint.experts import DOWN
from nvfp4_linear.checkpoint.names import in_block_order


@dataclass
class Conversion:
    """A converter, and the stored tensors that it splits, joins or reshapes."""

    model: Any
    converter: Any
    target: str  # the first of the tensors that it makes
    parts: dict[str, str] = field(default_factory=dict)  # the pattern that each stored one matches

    def in_order(self) -> list[str]:
        return sorted(self.parts, key=lambda n: self.converter.source_patterns.index(self.parts[n]))

    def run(self, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        converter = deepcopy(self.converter)
        for stored in self.in_order():
            converter.add_tensor(self.target, stored, self.parts[stored], read(stored))
        made = converter.convert(self.target, model=self.model, config=self.model.config)
        return {name: x[0] if isinstance(x, list) else x for name, x in made.items()}


class KeyMapping:
    def __init__(self, model: Any) -> None:
        loading = sys.modules["transformers.core_model_loading"]
        rules = sys.modules["transformers.conversion_mapping"].get_model_conversion_mapping(model)
        renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        self.model, self.state = model, model.state_dict()
        self.converters = {p: rule for rule in self._converters for p in rule.source_patterns}
        self._rename = functools.partial(
            loading.rename_source_key,
            weight_renamings=renamings,
            base_model_prefix=model.base_model_prefix,
            meta_state_dict=self.state,
        )
        self.target = functools.cache(self._find_target)
        self.holders = functools.cache(self._find_holders)

    def renamed(self, stored: str) -> str:
        """The model's name for a tensor or a module, before any converter."""
        return self._rename(stored, weight_converters=[])[0]

    def conversions(self, stored: Iterable[str]) -> dict[str, Conversion]:
        """By target, for those of these tensors that are converted."""
        found: dict[str, Conversion] = {}
        for name in in_block_order(stored):
            target, pattern = self.target(name)
            if target and pattern:
                conversion = Conversion(self.model, self.converters[pattern], target)
                found.setdefault(target, conversion).parts[name] = pattern
        return found

    def _find_target(self, stored: str) -> tuple[str | None, str | None]:
        """The model's tensor that this one goes to, if any, and its converter's pattern."""
        name, pattern = self._rename(stored, weight_converters=self._converters)
        if name in self.state:
            return name, pattern
        return stored if stored in self.state else None, None

    def _find_holders(self, mixture: str) -> dict[str, range]:
        """The modules that stack a mixture's experts, and the numbers that each holds."""
        state, usual = self.state, self.renamed(f"{mixture}.{DOWN}")
        # Step's models have names only for the stacks of their release.
        names = usual, self.renamed(f"{mixture.removesuffix('.experts')}.{DOWN}.weight")
        stacks = [name for name in names if name in state and name.endswith(f".{DOWN}")][:1]
        # ERNIE 4.5 VL deals them out to a module for text, and then to one for images.
        dealt = re.escape(usual.removesuffix(f"experts.{DOWN}")) + rf"\w+\.experts\.{DOWN}"
        holders, end = {}, 0
        for stack in stacks or filter(re.compile(dealt).fullmatch, state):
            holders[stack.removesuffix(f".{DOWN}")] = range(end, end := end + len(state[stack]))
        return holders
