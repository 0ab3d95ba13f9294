"""Which children a module's class reaches into for their weights, as its bytecode shows."""

import dis
import functools
import inspect
from collections import defaultdict
from collections.abc import Collection, Iterator
from types import CodeType

from torch import nn

_WEIGHTS = frozenset({"weight", "gate_up_proj", "down_proj"})
# Words in the names of methods that run before a model is quantized, or never.
_SET_UP = frozenset({"init", "initialize", "reset", "fuse", "unfuse"})


def reader_of(model: nn.Module, name: str, is_strict: bool) -> str | None:
    """The class above the layer `name` that reads its weight, if any.

    Unless `is_strict`, only code that `forward` can reach counts.
    """
    weights = _WEIGHTS if hasattr(model.get_submodule(name), "down_proj") else {"weight"}
    return _reader(model, name, weights, is_strict)


def takes_weight_type(model: nn.Module, name: str) -> bool:
    """Whether a `forward` above the layer `name` asks for its weight's dtype, as T5's does."""
    return _reader(model, name, {"weight.dtype"}, is_strict=False) is not None


def _reader(model: nn.Module, name: str, wanted: Collection[str], is_strict: bool) -> str | None:
    *path, leaf = name.split(".")
    for depth in reversed(range(len(path) + 1)):
        ancestor: type = type(model.get_submodule(".".join(path[:depth])))
        if any((leaf, weight) in _reads(ancestor, is_strict) for weight in wanted):
            return ancestor.__name__
    return None


@functools.cache
def _reads(kind: type, is_strict: bool) -> frozenset[tuple[str, str]]:
    """Each `.child.weight` and `.child.weight.dtype` in the class's code."""
    methods = _methods(kind)
    names = {name for name in methods if is_strict and _SET_UP.isdisjoint(name.split("_"))}
    reached, waiting = set(), ["forward"]
    while waiting:
        if (name := waiting.pop()) in methods and name not in reached:
            reached.add(name)
            waiting += [used for code in methods[name] for used in code.co_names]
    reads = set()
    for code in (code for name in names | reached for code in methods[name]):
        steps = (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
        loaded = [step.argval if step.opname == "LOAD_ATTR" else None for step in steps]
        for child, weight, after in zip(loaded, loaded[1:], loaded[2:], strict=False):
            if child and weight in _WEIGHTS:
                reads |= {(child, weight), (child, f"{weight}.{after}")}
    return frozenset(reads)


def _methods(kind: type) -> dict[str, list[CodeType]]:
    """The code of every method and property, also those that only super() reaches."""
    methods: dict[str, list[CodeType]] = defaultdict(list)
    for base in kind.__mro__:
        for name, member in vars(base).items():
            function = member.fget if isinstance(member, property) else member
            if inspect.isfunction(function):
                methods[name] += _with_nested(getattr(inspect.unwrap(function), "__code__", None))
    return dict(methods)


def _with_nested(code: object) -> Iterator[CodeType]:
    """`code`, and its lambdas, comprehensions and inner functions."""
    if isinstance(code, CodeType):
        yield code
        for constant in code.co_consts:
            yield from _with_nested(constant)
