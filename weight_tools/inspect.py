"""`weight_tools inspect`: its options and its report."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal

from weight_tools.options import AsJson, Checkpoint, left_alone_rows, row, show

if TYPE_CHECKING:
    from weight_tools.checker.summary import Summary


def inspect(
    path: Checkpoint,
    original: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="Show each layer's error against this model."),
    ] = None,
    plot: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Draw those errors in a .png, .svg or .pdf file."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show a checkpoint's format, size, bits a weight and the layers left alone."""
    if plot and original is None:
        raise typer.BadParameter("it needs --original, to compare with.", param_hint="--plot")
    from weight_tools.checker.plot import bars, check_picture, draw
    from weight_tools.checker.summary import summarize

    if plot:
        check_picture(plot)
    summary = summarize(path, original)
    errors = {layer.name: layer.error for layer in summary.layers if layer.error is not None}
    if plot:
        draw(errors, plot)
    chart = bars(errors) if errors and not plot else []
    show(as_json, asdict(summary), [*chart, *_rows(summary)])


def _rows(summary: "Summary") -> Iterator[str]:
    yield summary.path
    yield row("Format", summary.format)
    bits = f"{summary.bits_per_weight:.2f} bits each"
    yield row("Size", f"{decimal(summary.bytes)}: {summary.weights:,} weights, {bits}")
    bits = f"{summary.bits_per_quantized_weight:.2f} bits each"
    yield row("Quantized", f"{summary.quantized_weights:,} weights, {bits}")
    for scheme, count in Counter(layer.scheme for layer in summary.layers).items():
        yield row("Layers", f"{count} in {scheme}")
    yield from left_alone_rows(summary.left_alone)
    if summary.kv_cache:
        yield row("KV cache", summary.kv_cache)
    if summary.weight_error is not None:
        yield row("Weight error", f"{summary.weight_error:.4f}")
