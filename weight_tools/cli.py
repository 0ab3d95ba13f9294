"""The entry point: the list of commands, and how a failure reaches the user."""

import os
import signal
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from weight_tools import package_version
from weight_tools.commands.bench import bench
from weight_tools.commands.build import build
from weight_tools.commands.convert import convert
from weight_tools.commands.doctor import doctor
from weight_tools.commands.eval import evaluate
from weight_tools.commands.inspect import inspect
from weight_tools.commands.quantize import quantize
from weight_tools.commands.verify import verify
from weight_tools.terminal import plain

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(quantize)
app.command()(convert)
app.command()(inspect)
app.command()(verify)
app.command("eval")(evaluate)
app.command()(bench)
app.command()(doctor)
app.command()(build)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print("nvfp4-tl", package_version("nvfp4-tl") or "is not installed")
        raise typer.Exit


@app.callback()
def _overview(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, help="Print the version and exit."),
    ] = False,
) -> None:
    """Tools for models with 4-bit NVFP4 weights."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command and exit. What a user can mend gets one message; a bug gets its traceback."""
    # torch's threads spin while they wait, which is several times slower when cores are shared.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # clean up
    try:
        app(args=arguments, prog_name="weight_tools")
    except Exception as error:
        from nvfp4_linear.errors import KernelError, NVFP4Error

        if not isinstance(error, NVFP4Error | KernelError | OSError):
            raise
        print(f"error: {plain(str(error))}", file=sys.stderr)
        sys.exit(1)
    finally:
        signal.signal(signal.SIGTERM, previous)
