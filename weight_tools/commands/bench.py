"""`weight_tools bench`: its options and its report."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from weight_tools.commands.common import check_plot_path
from weight_tools.terminal import plain

if TYPE_CHECKING:
    from weight_tools.gpu.timing import Measurement

_LLAMA_8B = "6144x4096,4096x4096,28672x4096,4096x14336"
_ROW = (
    "{shape:>12} {tokens:>7}  {kernel:<12} {microseconds:>9} {teraflops:>8} "
    "{gigabytes_per_second:>6}"
)
_HEADINGS = {"microseconds": "µs", "teraflops": "TFLOP/s", "gigabytes_per_second": "GB/s"}


def bench(
    model: Annotated[
        str | None,
        typer.Argument(metavar="[MODEL]", help="A folder or a hub name, to take shapes from."),
    ] = None,
    shapes: Annotated[
        str | None,
        typer.Option(metavar="NxK,...", help="Outputs x inputs.  [default: Llama 3.1 8B's]"),
    ] = None,
    tokens: Annotated[
        str, typer.Option(metavar="M,...", help="Token counts.")
    ] = "1,16,32,64,128,256,512,2048,8192",
    backend: Annotated[str, typer.Option(help="Ours to time, by name.")] = "auto",
    activations: Annotated[str, typer.Option(help="auto, a16, fp8 or fp4.")] = "auto",
    plot_path: Annotated[
        Path | None, typer.Option("--plot", metavar="FILE", help="Also draw a .png, .svg or .pdf.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
) -> None:
    """Time our linear layer on this GPU, beside cuBLAS and Humming."""
    import torch

    from nvfp4_linear.errors import NVFP4Error
    from weight_tools.gpu import timing
    from weight_tools.gpu.shapes import model_shapes, parse_shapes, parse_tokens

    token_counts = parse_tokens(tokens)
    chosen = [] if model is None else model_shapes(model)
    if shapes is not None or not chosen:
        chosen += parse_shapes(_LLAMA_8B if shapes is None else shapes)
    if plot_path is not None:
        check_plot_path(plot_path)
    machine = timing.describe_machine(backend, activations)

    def show(line: str) -> None:
        print(plain(line), file=sys.stderr if as_json else sys.stdout, flush=True)

    show(", ".join(f"{key} {value}" for key, value in machine.items()))
    show(_ROW.format(shape="N x K", tokens="Tokens", kernel="Kernel", **_HEADINGS))
    measurements = []
    for shape in dict.fromkeys(chosen):
        try:
            for measurement in timing.measure(shape, token_counts, backend, activations):
                measurements.append(measurement)
                for record in measurement.records():
                    show(_ROW.format(**record))
        except torch.OutOfMemoryError:
            raise NVFP4Error(
                f"The GPU ran out of memory at {shape}. Free it, or give smaller --shapes or "
                "--tokens."
            ) from None

    speed_ups = timing.speed_ups(measurements)
    show("Speed-up over cuBLAS bf16, geometric mean of the shapes:")
    show(f"{'Tokens':<10}" + "".join(f"{count:>7}" for count in token_counts))
    for name, means in speed_ups.items():
        show(f"{name:<10}" + "".join(f"{mean:>7.2f}" for mean in means.values()))
    if as_json:
        records = [record for measurement in measurements for record in measurement.records()]
        print(
            json.dumps({"machine": machine, "results": records, "speed_ups": speed_ups}, indent=2)
        )
    if plot_path is not None:
        plot(measurements, machine["gpu"], plot_path)


def plot(measurements: Sequence["Measurement"], gpu: str, path: Path) -> None:
    """Speed-up against the number of tokens."""
    from matplotlib.figure import Figure

    from weight_tools.gpu.contenders import CUBLAS
    from weight_tools.gpu.timing import speed_ups

    figure = Figure(figsize=(7.5, 4.2), dpi=120, layout="constrained")
    axes = figure.add_subplot()
    for name, means in speed_ups(measurements).items():
        [line] = axes.plot(list(means), list(means.values()), marker="o", label=name)
        cells = [(m.tokens, m.microseconds) for m in measurements if name in m.microseconds]
        ratios = [times[CUBLAS] / times[name] for _, times in cells]
        axes.scatter([tokens for tokens, _ in cells], ratios, 8, color=line.get_color(), alpha=0.3)
    axes.axhline(1, color="gray", linestyle="--", label=CUBLAS)
    token_counts = sorted({m.tokens for m in measurements})
    axes.set_xscale("log", base=2)
    axes.set_xticks(token_counts, map(str, token_counts))
    axes.set(xlabel="Tokens", ylabel=f"Speed-up over {CUBLAS}", ylim=(0, None))
    axes.set_title(f"{gpu}: each shape, and their geometric mean", parse_math=False)
    axes.grid(alpha=0.25)
    axes.legend()
    figure.savefig(path)
