"""Hooks on modules that last for one `with` block."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

from torch import Tensor, nn


@contextmanager
def on_input(
    modules: Mapping[str, nn.Module], hook: Callable[[str, Tensor], Tensor | None]
) -> Iterator[None]:
    """Call `hook(name, input)` before each module. A tensor that it returns replaces the input."""

    def call(name: str, _: nn.Module, args: tuple) -> tuple | None:
        changed = hook(name, args[0]) if args and isinstance(args[0], Tensor) else None
        return None if changed is None else (changed, *args[1:])

    with ExitStack() as stack:
        for name, module in modules.items():
            stack.enter_context(module.register_forward_pre_hook(partial(call, name)))
        yield


@contextmanager
def on_output(
    modules: Mapping[str, nn.Module], hook: Callable[[str, Tensor, Tensor], None]
) -> Iterator[None]:
    """Call `hook(name, input, output)` after each module."""

    def call(name: str, _: nn.Module, args: tuple, output: Tensor) -> None:
        hook(name, args[0], output)

    with ExitStack() as stack:
        for name, module in modules.items():
            stack.enter_context(module.register_forward_hook(partial(call, name)))
        yield
