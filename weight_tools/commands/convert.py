"""`weight_tools convert`: its options and its report."""

from collections.abc import Iterator
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from weight_tools.commands.common import (
    AsJson,
    Checkpoint,
    DryRun,
    Overwrite,
    outcome_rows,
    serve_commands,
    serve_lines,
    show,
)
from weight_tools.commands.quantize import FormatName

if TYPE_CHECKING:
    from weight_tools.rewrite.from_nvfp4 import Report


class Target(StrEnum):
    NVFP4_TL = FormatName.NVFP4_TL.value
    MODELOPT = FormatName.MODELOPT.value
    COMPRESSED_TENSORS = FormatName.COMPRESSED_TENSORS.value
    BF16 = "bf16"


def convert(
    source: Checkpoint,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="OUT", help="A new folder.")],
    target: Annotated[Target, typer.Option("--format", help="The format to write.")],
    drop_strays: Annotated[
        bool, typer.Option("--drop-strays", help="Leave out tensors that no block has a place for.")
    ] = False,
    overwrite: Overwrite = False,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Rewrite an NVFP4 checkpoint in another format, or in bfloat16."""
    from weight_tools.rewrite.from_nvfp4 import convert_checkpoint

    report = convert_checkpoint(
        source, output, target.value, drop_strays=drop_strays, overwrite=overwrite, dry_run=dry_run
    )
    commands = serve_commands(report.output, report.format)
    show(as_json, asdict(report) | commands, _summary(report, commands))


def _summary(report: "Report", commands: dict[str, str]) -> Iterator[str]:
    yield (
        f"{'Would convert' if report.dry_run else 'Converted'} {report.converted_layers} layers "
        f"from {report.source_format} to {report.format} in {report.output}"
    )
    yield from outcome_rows(report)
    if not report.dry_run:
        yield from serve_lines(commands)
