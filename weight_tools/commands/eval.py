"""`weight_tools eval`: its options and its report."""

from collections.abc import Iterator
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from weight_tools.commands.common import AsJson, Columns, check_text, check_tokens, row, show

if TYPE_CHECKING:
    from weight_tools.calibration.kl import Report


class Activations(StrEnum):
    A16 = "a16"
    FP8 = "fp8"
    FP4 = "fp4"
    FP4_STATIC = "fp4-static"


NO_HEAD = (
    "The model has no output head, so its embeddings stood in. KL then only ranks checkpoints of "
    "this model, and perplexity means nothing."
)
USUAL = Activations.A16, Activations.FP8, Activations.FP4


def evaluate(
    original: Annotated[
        str, typer.Argument(metavar="ORIGINAL", help="The model before quantizing.")
    ],
    quantized: Annotated[
        str, typer.Argument(metavar="QUANTIZED", help="Its NVFP4 checkpoint, in any format.")
    ],
    text: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="A file, a folder or a data set on the hub.  [default: the original writes some]",
        ),
    ] = None,
    columns: Columns = None,
    tokens: Annotated[int, typer.Option(min=16, help="How much of the text to use.")] = 8192,
    activations: Annotated[
        list[Activations] | None,
        typer.Option(
            help="Measure only this setting. May be repeated.  [default: a16, fp8 and fp4]"
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Measure KL, top-1 agreement and perplexity against the original model."""
    check_tokens("--tokens", tokens)
    check_text("--text", text, columns)
    from weight_tools.calibration.kl import evaluate_checkpoint

    settings = [each.value for each in Activations if each in (activations or USUAL)]
    report = evaluate_checkpoint(original, quantized, text, tokens, settings, columns or ())
    show(as_json, asdict(report), _table(report))


def _table(report: "Report") -> Iterator[str]:
    yield f"{report.quantized} against {report.original}"
    source = report.text or "text that the original wrote"
    yield row("Text", f"{report.windows} x {report.window_tokens} tokens of {source}")
    yield row("Activations", f"{'KL':20}{'Top-1':>7}{'Perplexity':>13}")
    yield row("(original)", f"{report.original_perplexity:40.3f}")
    for setting, scores in report.activations.items():
        error = "" if scores.kl_error is None else f" +- {scores.kl_error:.4f}"
        kl = f"{scores.kl:.4f}{error}"
        yield row(setting, f"{kl:20}{scores.top1_agreement:7.1%}{scores.perplexity:13.3f}")
    if not report.has_head:
        yield row("Warning", NO_HEAD)
