"""`weight_tools quantize`: its options and its report."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal

from weight_tools.terminal import first_few, plain, shell_command

if TYPE_CHECKING:
    from weight_tools.quantizer.pipeline import Report


class Method(StrEnum):
    SEARCH = "search"
    RTN = "rtn"


def quantize(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A folder or a hub name.")],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="OUT", help="A new folder.  [default: ./<name>-nvfp4]"
        ),
    ] = None,
    method: Annotated[
        Method, typer.Option(help="Search each block's scale, or just round to nearest.")
    ] = Method.SEARCH,
    ignore: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN",
            help="Also leave these layers alone: a name, a glob or re:REGEX. May be repeated.",
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Quantize a model's linear layers to NVFP4."""
    from weight_tools.quantizer.pipeline import quantize_checkpoint

    report = quantize_checkpoint(model, output, method.value, ignore or [])
    if as_json:
        print(json.dumps(asdict(report) | {"serve_command": _serve_command(report)}, indent=2))
    else:
        print(*map(plain, _summary(report)), sep="\n")


def _serve_command(report: "Report") -> str:
    return shell_command("vllm", "serve", report.output, "--quantization", "nvfp4_tl")


def _summary(report: "Report") -> Iterator[str]:
    yield f"Quantized {report.quantized_layers} linear layers into {report.output}"
    for reason, names in report.left_alone.items():
        yield f"  Left alone    {reason}: {first_few(names)}"
    if report.files_not_copied:
        yield f"  Not copied    {first_few(report.files_not_copied)}"
    for warning in report.warnings:
        yield f"  Warning       {warning}"
    share = report.bytes_after / report.bytes_before
    sizes = f"{decimal(report.bytes_before)} -> {decimal(report.bytes_after)}"
    yield f"  Size          {sizes} ({share:.0%})"
    yield f"  Weight error  {report.weight_error:.4f} ({report.method})"
    yield "Serve it with:"
    yield f"  {_serve_command(report)}"
