"""`weight_tools inspect`: its options and its report."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal

from weight_tools.commands.common import (
    AsJson,
    Checkpoint,
    check_plot_path,
    left_alone_rows,
    row,
    show,
)
from weight_tools.terminal import plain

if TYPE_CHECKING:
    from weight_tools.model.summary import Summary

BAR_WIDTH = 30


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
    from weight_tools.model.summary import summarize

    if plot:
        check_plot_path(plot)
    summary = summarize(path, original)
    errors = {layer.name: layer.error for layer in summary.layers if layer.error is not None}
    if plot:
        _draw(errors, plot)
    chart = _bars(errors) if errors and not plot else []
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
        if any(layer.scheme.endswith("W4A4") for layer in summary.layers):
            yield row("Warning", "If it was smoothed, that counts as error here. Use `eval`.")


def _bars(errors: Mapping[str, float]) -> Iterator[str]:
    width, largest = max(map(len, errors)), max(errors.values()) or 1
    for layer, error in errors.items():
        yield f"{layer:{width}}  {error:.4f}  {'#' * round(BAR_WIDTH * error / largest)}"


def _draw(errors: Mapping[str, float], path: Path) -> None:
    """A line for each kind of layer, over the blocks. A block's experts are averaged."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    kinds: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for layer, error in errors.items():
        numbers = re.findall(r"\b\d{1,9}\b", layer)
        kinds[re.sub(r"\b\d+\b", "*", layer)][int(numbers[0]) if numbers else 0].append(error)
    with rc_context({"text.parse_math": False}):  # names are not TeX
        figure = Figure(figsize=(10, 5), layout="constrained")
        axes = figure.subplots()
        lines = [axes.plot([*b], [*map(fmean, b.values())], marker=".")[0] for b in kinds.values()]
        axes.set(xlabel="Block", ylabel="Weight error")
        axes.locator_params(axis="x", integer=True)
        figure.legend(lines, [*map(plain, kinds)], loc="outside right upper", fontsize="small")
        figure.savefig(path)
