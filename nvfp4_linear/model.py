"""quantize_model: swap a model's linears for NVFP4Linear."""

import dis
import functools
import inspect
import itertools
import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import TypeVar

import torch
from torch import nn

from nvfp4_linear.backends import check_settings, choose_backend
from nvfp4_linear.checkpoint.names import fused_group, ignore_rules
from nvfp4_linear.checkpoint.policy import by_reason, spared_linears
from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.linear import NVFP4Linear
from nvfp4_linear.quantize import absmax, global_scale_for, quantize

logger = logging.getLogger("nvfp4_linear")
Model = TypeVar("Model", bound=nn.Module)
_SET_UP = frozenset({"init", "initialize", "reset"})  # words in the names of set-up methods


def quantize_model(
    model: Model,
    ignore: str | Iterable[str] = (),
    *,
    include: str | Iterable[str] = (),
    method: str = "search",
    backend: str = "auto",
    activations: str = "auto",
) -> Model:
    """Replace the `nn.Linear`s inside `model`, in place, and return it.

    What the policy spares, such as heads, routers and towers, stays as it is unless `include`
    matches it. So does whatever `ignore` matches (see `IgnoreRule`), and, with a warning, a linear
    that cannot be swapped safely. Every weight is checked first, so a refusal changes nothing.
    """
    if isinstance(model, nn.Linear):
        raise NVFP4Error(
            "A lone nn.Linear cannot be swapped in place; use NVFP4Linear.from_linear."
        )
    check_settings(backend, activations)
    chosen = _choose_linears(model, ignore, include)
    if not chosen:
        logger.warning("quantize_model changed nothing: the model has no nn.Linear to swap")
    largest: dict[str, float] = defaultdict(float)
    for name, *_ in chosen:
        matrix, group = model.get_parameter(f"{name}.weight"), fused_group(name)
        largest[group] = max(largest[group], float(absmax(matrix, f"{name}.weight")))
        choose_backend(matrix.device, backend, activations, matrix.dtype)
    for names in chosen:  # by name, so that each original is freed as soon as it is replaced
        linear = model.get_submodule(names[0])
        assert isinstance(linear, nn.Linear)
        scale = global_scale_for(torch.tensor(largest[fused_group(names[0])], dtype=torch.float32))
        weight = quantize(linear.weight, method, scale)
        layer = NVFP4Linear.from_weight(
            weight, dtype=linear.weight.dtype, backend=backend, activations=activations
        )
        layer.bias = linear.bias
        for name in names:
            model.set_submodule(name, layer.train(linear.training))
    return model


def _choose_linears(
    model: nn.Module, ignore: str | Iterable[str], include: str | Iterable[str]
) -> list[list[str]]:
    """For each linear to swap, all the names under which the model holds it."""
    aliases: dict[nn.Linear, list[str]] = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, nn.Linear) and not isinstance(module, NVFP4Linear):
            aliases[module].append(name)
    layers = [name for names in aliases.values() for name in names]
    rules = ignore_rules(ignore), ignore_rules(include)
    for rule in itertools.chain(*rules):
        if not any(map(rule.matches, layers)):
            logger.warning("The pattern %r matches no nn.Linear of the model", rule.pattern)
    spared = spared_linears(layers, *rules)
    for reason, names in by_reason(spared).items():
        logger.info("quantize_model left alone %s: %s", ", ".join(map(repr, names)), reason)
    owners = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))

    chosen, unsafe = [], defaultdict(list)
    for linear, names in aliases.items():
        if any(name in spared for name in names):
            continue
        if hazard := _swap_hazard(model, linear, names, owners[id(linear.weight)]):
            unsafe[hazard].append(names[0])
        else:
            chosen.append(names)
    for hazard, names in unsafe.items():
        logger.warning("quantize_model left alone %s: %s", ", ".join(map(repr, names)), hazard)
    return chosen


def _swap_hazard(model: nn.Module, linear: nn.Linear, names: list[str], owners: int) -> str | None:
    """What would break if `linear` were replaced, if anything."""
    for name in names:
        *path, leaf = name.split(".")
        for depth in reversed(range(len(path) + 1)):
            ancestor: type = type(model.get_submodule(".".join(path[:depth])))
            if leaf in _children_whose_weight_is_read(ancestor):
                return f"{ancestor.__name__} reads the weight itself"
    if type(linear).forward is not nn.Linear.forward or "forward" in vars(linear):
        return f"{type(linear).__name__} has a forward of its own"
    if linear._forward_hooks or linear._forward_pre_hooks or linear._backward_hooks:
        return "hooks are attached"
    if owners != 1:
        return "the weight is tied to another layer or computed from other parameters"
    return None


@functools.cache
def _children_whose_weight_is_read(module_type: type) -> frozenset[str]:
    """Each `child` for which `.child.weight` appears in the class's code, set-up code aside."""
    children = set()
    for code in _method_code(module_type):
        steps = (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
        for first, second in itertools.pairwise(steps):
            if first.opname == second.opname == "LOAD_ATTR" and second.argval == "weight":
                children.add(first.argval)
    return frozenset(children)


def _method_code(module_type: type) -> Iterator[CodeType]:
    """The code of every method and property, also those that only super() reaches."""
    for base in module_type.__mro__:
        for name, member in vars(base).items():
            function = member.fget if isinstance(member, property) else member
            if inspect.isfunction(function) and _SET_UP.isdisjoint(name.split("_")):
                yield from _with_nested(getattr(inspect.unwrap(function), "__code__", None))


def _with_nested(code: object) -> Iterator[CodeType]:
    """`code`, and its lambdas, comprehensions and inner functions."""
    if isinstance(code, CodeType):
        yield code
        for constant in code.co_consts:
            yield from _with_nested(constant)
