"""Where a model holds its modules: under which names, in which wrappers, and by other ways."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

from torch import nn

from nvfp4_linear import floats
from nvfp4_linear.linear import NVFP4Linear

_COMPILED = "_orig_mod"  # the name of the module inside torch.compile's wrapper
_CHECKPOINTED = "_checkpoint_wrapped_module"


def names_of_modules(model: nn.Module) -> dict[nn.Module, list[str]]:
    names = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        names[module].append(name)
    return names


def swap(model: nn.Module, names: list[str], layer: nn.Module) -> None:
    """Put `layer` under all of a module's `names`. From a linear it takes all but the weight."""
    if isinstance(layer, NVFP4Linear):
        linear: Any = model.get_submodule(names[0])
        layer.bias = linear.bias
        floats.carry_over(linear, layer)
    for name in names:
        model.set_submodule(name, layer)


def uncompiled(model: nn.Module) -> nn.Module:
    """The module inside torch.compile's wrapper, whose names are the usual ones."""
    return dict(model.named_children()).get(_COMPILED, model)


@contextmanager
def unwrapped(model: nn.Module) -> Iterator[nn.Module]:
    """`model` without PyTorch's wrappers, around it or within it, which change only its names."""
    root = nn.ModuleList([model])
    taken = list(_take_out_wrappers(root))
    try:
        yield root[0]
    finally:
        for parent, name, wrapper, inner in reversed(taken):
            wrapper._modules[inner], parent._modules[name] = parent._modules[name], wrapper


def _take_out_wrappers(parent: nn.Module) -> Iterator[tuple[nn.Module, str, nn.Module, str]]:
    for name, child in list(parent._modules.items()):
        while child is not None and (inner := _wrapped_name(child)):
            yield parent, name, child, inner
            child = parent._modules[name] = child._modules[inner]
        if child is not None:
            yield from _take_out_wrappers(child)


def _wrapped_name(module: nn.Module) -> str | None:
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return "module"
    return next((name for name in (_COMPILED, _CHECKPOINTED) if name in module._modules), None)


def other_holders(model: nn.Module) -> dict[nn.Module, str]:
    """For a module, what would go on using it or its weight after a swap."""
    holders = {m: "torch.compile" for name, m in model.named_modules() if name.endswith(_COMPILED)}
    held = {id(x): name for name, x in unregistered(model)}
    for module in model.modules():
        weight = dict(module.named_parameters(recurse=False)).get("weight")
        if name := held.get(id(module)) or held.get(id(weight)):
            holders[module] = name
    return holders


def unregistered(model: nn.Module) -> Iterator[tuple[str, object]]:
    """What plain attributes hold, also within lists, dicts and callables, by the attribute's name.

    PyTorch does not know of these, so no swap and no state dict reaches them.
    """
    for path, module in model.named_modules():
        own = {id(module), id(None), *map(id, module._parameters.values())}
        for name in () if _wrapped_name(module) else vars(module).keys() - floats.MODULE_STATE:
            held = (x for x in _contents(vars(module)[name], depth=3) if id(x) not in own)
            yield from ((f"{path}.{name}".removeprefix("."), x) for x in held)


def _contents(value: object, depth: int) -> Iterator[object]:
    if isinstance(value, MethodType):
        value = value.__self__
    elif isinstance(value, functools.partial):
        value = value.func, *value.args, *value.keywords.values()
    if not isinstance(value, list | tuple | set | dict):
        yield value
    elif depth:
        for each in value.values() if isinstance(value, dict) else value:
            yield from _contents(each, depth - 1)
