"""The options and the output that several commands share."""

import json
from collections.abc import Iterable, Iterator, Mapping
from enum import StrEnum
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.filesize import decimal

from weight_tools.terminal import plain, shell_command

if TYPE_CHECKING:
    from weight_tools.storage.job import Outcome

MOST_TOKENS = 2**22  # 64 times the most that calibration takes by default
_TRIAL_CHARACTERS = 2**20
_PICTURES = ".png", ".svg", ".pdf"

Checkpoint = Annotated[
    str, typer.Argument(metavar="PATH", help="An NVFP4 checkpoint: a folder or a hub name.")
]
Columns = Annotated[
    list[str] | None,
    typer.Option(
        "--column",
        metavar="NAME",
        help="The column that holds the text. Give two for a prompt and its answer.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Print the plan and the output's size; write nothing.")
]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace the model at OUT, once the new one is whole.")
]


class Dtype(StrEnum):
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"


def show(as_json: bool, report: Mapping[str, Any], lines: Iterable[str]) -> None:
    print(json.dumps(report, indent=2) if as_json else "\n".join(map(plain, lines)))


def row(label: str, text: str) -> str:
    return f"  {label:14}{text}"


def left_alone_rows(left_alone: Mapping[str, list[str]]) -> Iterator[str]:
    from nvfp4_linear.messages import first_few

    for reason, names in left_alone.items():
        yield row("Left alone", f"{reason}: {first_few(names)}")


def outcome_rows(outcome: "Outcome") -> Iterator[str]:
    from nvfp4_linear.messages import first_few

    if outcome.files_not_copied:
        yield row("Not copied", first_few(outcome.files_not_copied))
    for warning in outcome.warnings:
        yield row("Warning", warning)
    if outcome.resumed_steps:
        yield row("Resumed", f"{outcome.resumed_steps} steps were kept from an interrupted run")
    sizes = f"{decimal(outcome.bytes_before)} -> {decimal(outcome.bytes_after)}"
    yield row("Size", f"{sizes} ({outcome.bytes_after / outcome.bytes_before:.0%})")


def serve_commands(output: str, format_name: str) -> dict[str, str]:
    """With our kernels, and with vLLM's own if it reads the format. By their keys in a report."""
    stock = shell_command("vllm", "serve", output)
    if format_name == "bf16":
        return {"serve_command": stock}
    ours = {"serve_command": f"{stock} --quantization nvfp4_tl"}
    return ours if format_name == "nvfp4_tl" else ours | {"stock_serve_command": stock}


def serve_lines(commands: Mapping[str, str]) -> Iterator[str]:
    headings = "Serve it with:", "Or, where nvfp4-tl is not installed, on vLLM's own kernels:"
    for heading, command in zip(headings, commands.values(), strict=False):
        yield from (heading, f"  {command}")


def check_tokens(option: str, tokens: int | None) -> None:
    from nvfp4_linear.errors import NVFP4Error

    if tokens and tokens > MOST_TOKENS:
        raise NVFP4Error(f"{option} is above the limit of {MOST_TOKENS:,}. Ask for fewer.")


def check_text(option: str, source: Path | None, columns: list[str] | None) -> None:
    """Refuse now what would otherwise fail once the model has been fetched and read."""
    from nvfp4_linear.errors import NVFP4Error

    if columns and source is None:
        raise NVFP4Error(f"--column needs a data set. Name one with {option}.")
    if source is not None:
        from weight_tools.calibration.documents import read_documents
        from weight_tools.calibration.records import is_on_hub

        if not is_on_hub(source) and source.is_file():  # a pipe can be read only once
            read_documents(source, _TRIAL_CHARACTERS, columns or ())


def check_plot_path(path: Path) -> None:
    """Refuse now what would otherwise fail after minutes of work."""
    from nvfp4_linear.errors import NVFP4Error

    if path.suffix.lower() not in _PICTURES or not path.parent.is_dir() or path.is_dir():
        raise NVFP4Error(
            f"--plot is {path}; expected a {' or '.join(_PICTURES)} file in an existing folder."
        )
    if find_spec("matplotlib") is None:
        raise NVFP4Error("--plot needs matplotlib. Run `pip install matplotlib`.")
