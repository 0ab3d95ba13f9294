"""The entry point: the list of commands, and how a failure reaches the user."""

import os
import signal
import sys
from collections.abc import Callable, Iterable, Sequence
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
from weight_tools.commands.report import report
from weight_tools.commands.verify import verify
from weight_tools.terminal import note, plain_logging

# Each command, and examples of its arguments.
_COMMANDS: dict[str, tuple[Callable[..., None], list[str]]] = {
    "quantize": (
        quantize,
        ["Qwen/Qwen3-8B", "./model -o out --method gptq", "./model --format modelopt --dry-run"],
    ),
    "convert": (
        convert,
        ["Qwen3-8B-nvfp4 -o out --format compressed-tensors", "./model -o out --format bf16"],
    ),
    "inspect": (inspect, ["Qwen3-8B-nvfp4", "Qwen3-8B-nvfp4 --original Qwen/Qwen3-8B"]),
    "verify": (verify, ["Qwen3-8B-nvfp4"]),
    "eval": (evaluate, ["Qwen/Qwen3-8B Qwen3-8B-nvfp4", "./model ./model-nvfp4 --tokens 32768"]),
    "bench": (bench, ["Qwen/Qwen3-8B --tokens 1,16,2048", "--shapes 6144x4096 --plot speed.png"]),
    "doctor": (doctor, ["", "--json"]),
    "report": (report, ["", "-o rtx5090.json"]),
    "build": (build, ["--arch sm_120a -o kernels"]),
}


def _examples(calls: Iterable[tuple[str, str]]) -> str:
    lines = (f"  weight_tools {name} {arguments}".rstrip() for name, arguments in calls)
    return "\n".join(["\b", "Examples:", *lines])  # the first keeps them from being rewrapped


app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    epilog=_examples((name, examples[0]) for name, (_, examples) in _COMMANDS.items()),
)
for name, (command, examples) in _COMMANDS.items():
    summary = str(command.__doc__).partition("\n")[0]  # left to itself, the list cuts this short
    app.command(name, short_help=summary, epilog=_examples((name, x) for x in examples))(command)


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


def _explanation(error: Exception) -> str | None:
    """None for a bug."""
    from nvfp4_linear.errors import KernelError, NVFP4Error

    if isinstance(error, NVFP4Error | KernelError | OSError):
        return str(error)
    if isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error):  # torch has no type
        return "This machine ran out of memory. Free some, and run the same command again."
    return None


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command and exit. What a user can mend gets one message; a bug gets its traceback."""
    # torch's threads spin while they wait, which is several times slower when cores are shared.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # clean up
    try:
        with plain_logging():
            app(args=arguments, prog_name="weight_tools")
    except Exception as error:
        if (message := _explanation(error)) is None:
            raise
        note(f"error: {message}")
        sys.exit(1)
    finally:
        signal.signal(signal.SIGTERM, previous)
