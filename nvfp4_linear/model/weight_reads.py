"""Which children a module's class reaches into for their weights, as its bytecode shows."""

import dis
import functools
import inspect
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator
from types import CodeType

from torch import nn

_WEIGHTS = frozenset({"weight", "gate_up_proj", "down_proj"})
# Words in the names of methods that run before a model is quantized, or never.
_SET_UP = frozenset({"init", "initialize", "reset", "fuse", "unfuse"})
# Methods that hand out a container's members.
_MEMBERS = frozenset({"values", "items", "children", "named_children"})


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
    siblings = list(model.get_submodule(".".join(path))._modules)
    indices = leaf, siblings.index(leaf) - len(siblings), "*"
    for depth in reversed(range(len(path) + 1)):
        ancestor: type = type(model.get_submodule(".".join(path[:depth])))
        container = path[-1] if path[depth:] else ""
        spellings = leaf, *(f"{container}[{index}]" for index in indices)
        if not _reads(ancestor, is_strict).isdisjoint(itertools.product(spellings, wanted)):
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
    codes = (code for name in names | reached for code in methods[name])
    return frozenset(read for code in codes for read in _reads_in(code, {"self": ""}))


def _reads_in(code: CodeType, variables: dict[str, str | None]) -> Iterator[tuple[str, str]]:
    """Follows a child through variables, indices and loops: `fc`, `layers[0]` or `layers[*]`."""
    steps = (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    child, comprehension = None, None  # what the expression stands for so far
    for step, after in itertools.pairwise(steps):
        operation, value = step.opname, step.argval
        if operation in ("LOAD_ATTR", "LOAD_METHOD"):
            if child and value in _WEIGHTS:
                yield from ((child, value), (child, f"{value}.{after.argval}"))
            child = child if value in _MEMBERS else value
        elif after.opname == "BINARY_SUBSCR" or after.argrepr == "[]":
            index = value if operation in ("LOAD_CONST", "LOAD_SMALL_INT") else "*"
            child = f"{child}[{index}]"
        elif operation == "FOR_ITER":
            child = f"{child}[*]"
        elif isinstance(value, CodeType):
            comprehension = value
        elif operation == "GET_ITER" and comprehension:
            yield from _reads_in(comprehension, variables | {".0": child})
        elif "FAST" in operation or "DEREF" in operation:  # from Python 3.13, maybe two at once
            names = value if isinstance(value, tuple) else (value,)
            if operation.startswith("STORE"):
                variables |= dict.fromkeys(names[: operation.count("STORE")], child)
            if "LOAD" in operation:
                child = variables.get(names[-1])
        elif operation == "LOAD_GLOBAL":
            child = None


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
