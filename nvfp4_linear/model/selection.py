"""Which of a model's modules `quantize_model` replaces, and why each other one stays."""

import logging
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from nvfp4_linear import floats
from nvfp4_linear.checkpoint.names import IgnoreRule, ignore_rules
from nvfp4_linear.checkpoint.policy import (
    IGNORED,
    Role,
    by_reason,
    is_head_or_router,
    spared_linears,
)
from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.experts import NVFP4Experts
from nvfp4_linear.layer import QuantizedLayer
from nvfp4_linear.linear import NVFP4Linear
from nvfp4_linear.messages import listed
from nvfp4_linear.model import pretrained
from nvfp4_linear.model.fused_experts import FusedExperts
from nvfp4_linear.model.structure import names_of_modules, other_holders
from nvfp4_linear.model.weight_reads import reader_of

logger = logging.getLogger("nvfp4_linear")


@dataclass
class Selection:
    aliases: dict[str, list[str]] = field(default_factory=dict)  # all names of each chosen module
    experts: dict[str, FusedExperts] = field(default_factory=dict)  # those of them that are such
    spared: dict[str, str] = field(default_factory=dict)  # on purpose, with the reason
    unsafe: dict[str, str] = field(default_factory=dict)  # those that one would expect quantized

    def log(self) -> None:
        for level, reasons in (logging.INFO, self.spared), (logging.WARNING, self.unsafe):
            for reason, names in by_reason(reasons).items():
                logger.log(level, "quantize_model left alone %s: %s", listed(names), reason)


def count_weights(model: nn.Module) -> tuple[int, int]:
    """How many of its weights are quantized, and how many it has."""
    quantized = 0
    for module in model.modules():
        if isinstance(module, NVFP4Linear):
            quantized += module.in_features * module.out_features
        elif isinstance(module, NVFP4Experts):
            matrices = module.num_experts * (module.activation.parts + 1)
            quantized += matrices * module.hidden_size * module.intermediate_size
    held = (p for p in model.parameters() if not nn.parameter.is_lazy(p))
    return quantized, quantized + sum(parameter.numel() for parameter in held)


def select(
    model: nn.Module, ignore: str | Iterable[str], include: str | Iterable[str]
) -> Selection:
    modules = names_of_modules(model)
    candidates = {m: names for m, names in modules.items() if names != [""] and _is_candidate(m)}
    layers = [name for names in candidates.values() for name in names]
    ignoring, including = _rules("ignore", ignore, layers), _rules("include", include, layers)
    spared = spared_linears(layers, ignoring, including)
    owners = Counter(id(p) for module in modules for p in module.parameters(recurse=False))
    holders, reshaped = other_holders(model), pretrained.reshaped_on_saving(model)

    selection = Selection()
    for module, names in modules.items():
        name = names[0]
        if isinstance(module, QuantizedLayer):
            continue
        if module not in candidates:
            if any(map(_is_matrix, module.parameters(recurse=False))):
                selection.spared[name] = _kind_of(name, module)
        elif reason := next(filter(None, map(spared.get, names)), None):
            selection.spared[name] = "matched by ignore" if reason == IGNORED else reason
        elif name in reshaped and floats.is_linear(module) and not _matches(including, names):
            selection.unsafe[name] = "transformers saves the weight in another form"
        elif hazard := _hazard(model, module, names, owners, _matches(including, names)):
            selection.unsafe[name] = hazard
        elif module in holders:
            selection.unsafe[name] = f"{holders[module]} holds it too, and would keep the original"
        elif floats.is_linear(module):
            selection.aliases[name] = names
        elif (fused := FusedExperts.of(module)) and (
            fused := pretrained.with_stored_names(model, name, fused)
        ):
            selection.aliases[name] = names
            selection.experts[name] = fused
        else:
            kind = type(module).__name__
            selection.unsafe[name] = f"{kind} holds experts in a form that NVFP4Experts lacks"
    return selection


def _rules(argument: str, patterns: str | Iterable[str], layers: list[str]) -> list[IgnoreRule]:
    is_several = isinstance(patterns, Iterable) and not isinstance(patterns, str)
    texts: list[Any] = list(patterns) if is_several else [patterns]
    for text in texts:
        if not isinstance(text, str):
            raise NVFP4Error(f"{argument} holds {text!r}; expected names, globs or 're:REGEX'.")
    for rule in (rules := ignore_rules(texts)):
        if not any(map(rule.matches, layers)):
            logger.warning("The pattern %r matches no nn.Linear or experts", rule.pattern)
    return rules


def _matches(rules: list[IgnoreRule], names: list[str]) -> bool:
    return any(rule.matches(name) for rule in rules for name in names)


def _is_matrix(parameter: Tensor) -> bool:
    return not nn.parameter.is_lazy(parameter) and sum(size > 1 for size in parameter.shape) > 1


def _is_candidate(module: nn.Module) -> bool:
    """Whether it is a linear or a mixture's experts, quantized or not."""
    if floats.is_linear(module) or isinstance(module, NVFP4Experts):
        return True
    kind = type(module).__name__.lower()
    is_mixture = "expert" in kind or "moe" in kind
    return (
        is_mixture
        and any(map(_is_matrix, module.parameters(recurse=False)))
        and not any(word in kind for word in ("router", "gate", "gating", "embed"))
    )


def _kind_of(name: str, module: nn.Module) -> str:
    if is_head_or_router(name):
        return Role.HEAD_OR_ROUTER.value
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return Role.EMBEDDING.value
    return f"{type(module).__name__} is not a linear layer"


def _hazard(
    model: nn.Module, module: nn.Module, names: list[str], owners: Counter[int], is_included: bool
) -> str | None:
    """What would break if `module` were replaced, if anything."""
    for name in names:
        if reader := reader_of(model, name, is_strict=not is_included):
            return f"{reader} reads the weight itself"
    if floats.is_linear(module):
        hazard = NVFP4Linear.objection(module) or floats.loss_in_swap(module)
    else:
        hazard = floats.attachment(module)
    matrices = [p for p in module.parameters(recurse=False) if not hazard and p.ndim > 1]
    if any(owners[id(matrix)] > 1 for matrix in matrices):
        return "the weight is tied to another layer"
    if wide := [matrix.dtype for matrix in matrices if matrix.itemsize > 4]:
        return f"it computes in {wide[0]}"
    if any(matrix._backward_hooks or matrix._post_accumulate_grad_hooks for matrix in matrices):
        return "hooks are attached to the weight"
    return hazard
