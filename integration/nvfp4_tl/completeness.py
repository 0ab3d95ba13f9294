"""Compare a checkpoint's index with its model, as transformers defines it.

vLLM finds a missing tensor for unquantized models only and passes over a stray bias, and
transformers only warns of either.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from nvfp4_linear.checkpoint.experts import expert_of
from nvfp4_linear.checkpoint.index import Index
from nvfp4_linear.checkpoint.layer import REMEDY
from nvfp4_linear.checkpoint.policy import DRAFT_HEAD
from nvfp4_linear.checkpoint.strays import DROP_IT, STRAY, find_strays, passed_over
from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.model.key_mapping import KeyMapping

_LISTED = 8  # missing tensors, in a refusal


class Account(NamedTuple):
    missing: list[str]  # the model's parameters that no tensor gives
    spare: list[str]  # the tensors that it has no use for
    strays: list[str]  # those of them that lie in its blocks

    def check(self) -> None:
        if self.missing:
            raise lacking(self.missing)
        if self.strays:
            raise NVFP4Error(f"{self.strays[0]} {STRAY}. {DROP_IT}")


def account_for(index: Index, mapping: KeyMapping) -> Account:
    """Single experts count as their mixture, since they are checked as they load."""
    model, known, renamed = mapping.model, mapping.state, mapping.renamed

    def given_by(name: str) -> list[str]:
        layer, _, kind = name.rpartition(".")
        if expert := expert_of(layer):
            if not (holders := mapping.holders(expert.mixture)):  # they are modules, or absent
                module = renamed(name).removesuffix(f"{expert.number}.{expert.leaf}.{kind}")
                return [own for own in known if own.startswith(module) and own.endswith(kind)]
            stacks = (own for own in known if own.rpartition(".")[0] in holders)
            return [own for own in stacks if own.endswith("_bias") == (kind == "bias")]
        own, pattern = mapping.target(name)
        if own and pattern:
            targets = mapping.converters[pattern].target_patterns
            return [own.replace(targets[0], target) for target in targets]
        return [own] if own else []

    alike = {re.sub(r"(?<=\.experts\.)\d+\.\w+", "", name): name for name in index.as_floats}
    given = {name: given_by(name) for name in alike.values()}
    stored = {own for owns in given.values() for own in owns}
    tied = model.all_tied_weights_keys  # a tied tensor may be stored under either name
    stored |= {*tied, *(first for second, first in tied.items() if second in stored)}
    optional = model._keys_to_ignore_on_load_missing or ()
    missing = [n for n, _ in model.named_parameters() if n not in stored and not _has(optional, n)]
    unwanted = DRAFT_HEAD, *passed_over(model)
    spare = {renamed(name): name for name, owns in given.items() if not owns}
    spare = {own: n for own, n in spare.items() if not (_has(unwanted, own) or _has(unwanted, n))}
    return Account(missing, [*spare.values()], [spare[own] for own in find_strays(spare, known)])


def lacking(names: Sequence[str]) -> NVFP4Error:
    """The refusal of a checkpoint without these tensors."""
    more = f" and {len(names) - _LISTED} more tensors" if len(names) > _LISTED else ""
    return NVFP4Error(f"The checkpoint lacks {', '.join(names[:_LISTED])}{more}. {REMEDY}")


def _has(patterns: Sequence[str], name: str) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)
