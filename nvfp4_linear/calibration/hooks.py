"""Hooks on modules that last for one `with` block."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

_KEYWORD = "input"  # what nn.Linear calls its argument


class StopForward(Exception):
    """Raised inside a forward pass of which the rest is not needed."""


@contextmanager
def on_input(
    modules: Mapping[str, nn.Module], hook: Callable[[str, Tensor], Tensor | None]
) -> Iterator[None]:
    """Call `hook(name, input)` before each module. A tensor that it returns replaces the input."""

    def call(name: str, _: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple | None:
        x = _input(args, kwargs)
        if not isinstance(x, Tensor) or (changed := hook(name, x)) is None:
            return None
        return ((changed, *args[1:]), kwargs) if args else ((), kwargs | {_KEYWORD: changed})

    with ExitStack() as stack:
        for name, module in modules.items():
            handle = module.register_forward_pre_hook(partial(call, name), with_kwargs=True)
            stack.enter_context(handle)
        yield


@contextmanager
def on_output(
    modules: Mapping[str, nn.Module], hook: Callable[[str, Tensor, Tensor], None]
) -> Iterator[None]:
    """Call `hook(name, input, output)` after each module."""

    def call(name: str, _: nn.Module, args: tuple, kwargs: dict[str, Any], output: Tensor) -> None:
        hook(name, _input(args, kwargs), output)

    with ExitStack() as stack:
        for name, module in modules.items():
            stack.enter_context(module.register_forward_hook(partial(call, name), with_kwargs=True))
        yield


def _input(args: tuple, kwargs: dict[str, Any]) -> Any:
    return args[0] if args else kwargs.get(_KEYWORD)
