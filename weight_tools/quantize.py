"""`weight_tools quantize`: its options and its report."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from weight_tools.options import AsJson, DryRun, Overwrite, left_alone_rows, outcome_rows, row, show
from weight_tools.terminal import shell_command

if TYPE_CHECKING:
    from weight_tools.quantizer.pipeline import Report


class Method(StrEnum):
    SEARCH = "search"
    RTN = "rtn"


class FormatName(StrEnum):
    NVFP4_TL = "nvfp4_tl"
    MODELOPT = "modelopt"
    COMPRESSED_TENSORS = "compressed-tensors"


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
    format_name: Annotated[
        FormatName, typer.Option("--format", help="The format to write.")
    ] = FormatName.NVFP4_TL,
    overwrite: Overwrite = False,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Quantize a model's linear layers to NVFP4."""
    from weight_tools.quantizer.pipeline import quantize_checkpoint

    report = quantize_checkpoint(
        model,
        output,
        method.value,
        ignore or [],
        format_name=format_name.value,
        overwrite=overwrite,
        dry_run=dry_run,
    )
    command = shell_command("vllm", "serve", report.output, "--quantization", "nvfp4_tl")
    show(as_json, asdict(report) | {"serve_command": command}, _summary(report, command))


def _summary(report: "Report", serve_command: str) -> Iterator[str]:
    verb = "Would quantize" if report.dry_run else "Quantized"
    yield f"{verb} {report.quantized_layers} linear layers into {report.output}"
    yield row("Format", report.format)
    if report.dry_run:
        for kind, count in Counter(name.rpartition(".")[2] for name in report.layers).items():
            yield row("Quantize", f"{count} x {kind}")
    yield from left_alone_rows(report.left_alone)
    yield from outcome_rows(report)
    if not report.dry_run:
        yield row("Weight error", f"{report.weight_error:.4f} ({report.method})")
        yield "Serve it with:"
        yield f"  {serve_command}"
