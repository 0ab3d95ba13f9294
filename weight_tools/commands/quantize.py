"""`weight_tools quantize`: its options and its report."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from weight_tools.commands.common import (
    AsJson,
    Columns,
    DryRun,
    Overwrite,
    check_text,
    check_tokens,
    left_alone_rows,
    outcome_rows,
    row,
    serve_commands,
    serve_lines,
    show,
)

if TYPE_CHECKING:
    from weight_tools.rewrite.from_floats import Report


class Method(StrEnum):
    SEARCH = "search"
    RTN = "rtn"
    GPTQ = "gptq"


class Activations(StrEnum):
    A16 = "a16"
    FP4 = "fp4"


class KVCache(StrEnum):
    FP8 = "fp8"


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
        Method,
        typer.Option(
            help="Search each block's scale; just round to nearest; or run the model and correct "
            "the errors of rounding, which is slower and by far the most accurate."
        ),
    ] = Method.SEARCH,
    activations: Annotated[
        Activations,
        typer.Option(help="fp4 smooths the model for FP4 activations, and writes input scales."),
    ] = Activations.A16,
    kv_cache: Annotated[
        KVCache | None, typer.Option(help="Calibrate and write the scales of an FP8 KV cache.")
    ] = None,
    calibration: Annotated[
        Path | None,
        typer.Option(
            metavar="TEXT",
            help="A file, a folder or a data set on the hub to run the model on.  "
            "[default: the model writes some]",
        ),
    ] = None,
    columns: Columns = None,
    calibration_tokens: Annotated[
        int | None,
        typer.Option(
            min=16, help="How much text to use.  [default: 32 x the hidden size, at most 65536]"
        ),
    ] = None,
    seed: Annotated[
        int, typer.Option(min=0, max=2**31 - 1, help="For the text that the model writes.")
    ] = 0,
    keep_sensitive: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE",
            help="Leave the layers that hurt most unquantized, letting the weights grow by at most "
            "this much: 5%, 200MB.",
        ),
    ] = None,
    ignore: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN",
            help="Also leave these layers alone: a name, a glob or re:REGEX. May be repeated.",
        ),
    ] = None,
    include: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN",
            help="Also quantize these layers, such as lm_head or embed_tokens. May be repeated.",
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
    check_tokens("--calibration-tokens", calibration_tokens)
    check_text("--calibration", calibration, columns)
    from weight_tools.rewrite.from_floats import Text, quantize_checkpoint

    report = quantize_checkpoint(
        model,
        output,
        method.value,
        ignore or [],
        include=include or [],
        format_name=format_name.value,
        text=Text(calibration, calibration_tokens, seed, tuple(columns or ())),
        keep_sensitive=keep_sensitive,
        fp4_activations=activations == Activations.FP4,
        fp8_kv_cache=kv_cache == KVCache.FP8,
        overwrite=overwrite,
        dry_run=dry_run,
    )
    commands = serve_commands(report.output, report.format)
    show(as_json, asdict(report) | commands, _summary(report, commands))


def _summary(report: "Report", commands: dict[str, str]) -> Iterator[str]:
    verb = "Would quantize" if report.dry_run else "Quantized"
    yield f"{verb} {report.quantized_layers} linear layers into {report.output}"
    yield row("Format", report.format)
    if report.dry_run:
        for kind, count in Counter(name.rpartition(".")[2] for name in report.layers).items():
            yield row("Quantize", f"{count} x {kind}")
    yield from left_alone_rows(report.left_alone)
    if report.input_scales:
        smoothed = "" if report.dry_run else f", {report.smoothed_layers} smoothed"
        yield row("Activations", f"FP4: {report.input_scales} layers with input scales{smoothed}")
    if report.kv_cache:
        yield row("KV cache", report.kv_cache.upper())
    if report.calibration_tokens:
        source = report.calibration or "text that the model wrote"
        yield row("Calibration", f"{report.calibration_tokens} tokens of {source}")
    yield from outcome_rows(report)
    if not report.dry_run:
        yield row("Weight error", f"{report.weight_error:.4f} ({report.method})")
        yield from serve_lines(commands)
