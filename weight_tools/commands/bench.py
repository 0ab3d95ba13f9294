"""`weight_tools bench`: its options and its report."""

import json
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from weight_tools.commands.common import check_plot_path
from weight_tools.gpu import LLAMA_8B, TOKENS
from weight_tools.terminal import plain

if TYPE_CHECKING:
    from weight_tools.gpu.timing import Measurement

_ROW = (
    "{shape:>12} {tokens:>7}  {kernel:<14} {microseconds:>9} {teraflops:>8} "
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
    tokens: Annotated[str, typer.Option(metavar="M,...", help="Token counts.")] = TOKENS,
    backend: Annotated[str, typer.Option(help="Ours to time, by name.")] = "auto",
    activations: Annotated[str, typer.Option(help="auto, a16, fp8, fp4 or fp4-search.")] = "auto",
    serving: Annotated[
        bool, typer.Option("--serving", help="Time all of MODEL in vLLM, not its linears.")
    ] = False,
    settings: Annotated[
        list[str] | None,
        typer.Option(metavar="JSON", help="With --serving, also time ours with these. Repeatable."),
    ] = None,
    plot_path: Annotated[
        Path | None, typer.Option("--plot", metavar="FILE", help="Also draw a .png, .svg or .pdf.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
) -> None:
    """Time our linears or a whole model on this GPU, beside cuBLAS, FP8 and stock vLLM."""
    import torch

    from nvfp4_linear.checkpoint.files import CONFIG, read_json
    from nvfp4_linear.errors import NVFP4Error
    from weight_tools.gpu import timing
    from weight_tools.gpu.shapes import model_shapes, parse_shapes, parse_tokens
    from weight_tools.storage.source import Source

    def show(line: str) -> None:
        print(plain(line), file=sys.stderr if as_json else sys.stdout, flush=True)

    if serving or settings:
        if not serving or model is None or shapes is not None or plot_path is not None:
            raise NVFP4Error(
                "--serving takes a MODEL, and no --shapes or --plot; --settings needs --serving."
            )
        chosen_ones = {"backend": backend, "activations": activations}
        first = {key: value for key, value in chosen_ones.items() if value != "auto"}
        all_settings = [first, *(first | _parse_settings(text) for text in settings or ())]
        machine = timing.describe_machine(backend, activations)
        show(", ".join(f"{key} {value}" for key, value in machine.items()))
        config = read_json(Source.find(model).folder / CONFIG)
        report = {"machine": machine} | bench_serving(config, all_settings, show)
        if as_json:
            print(json.dumps(report, indent=2))
        return

    token_counts = parse_tokens(tokens)
    chosen = [] if model is None else model_shapes(model)
    if shapes is not None or not chosen:
        chosen += parse_shapes(LLAMA_8B if shapes is None else shapes)
    if plot_path is not None:
        check_plot_path(plot_path)
    machine = timing.describe_machine(backend, activations)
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

    summary = timing.summarize(measurements)
    for line in speed_up_lines(summary["speed_ups"]):
        show(line)
    if as_json:
        print(json.dumps({"machine": machine} | summary, indent=2))
    if plot_path is not None:
        plot(measurements, machine["gpu"], plot_path)


def _parse_settings(text: str) -> dict[str, Any]:
    from nvfp4_linear.errors import NVFP4Error

    with suppress(ValueError):
        if isinstance(settings := json.loads(text), dict):
            return settings
    raise NVFP4Error(f'--settings is {text!r}; expected JSON, as in {{"head": "shortlist"}}.')


def speed_up_lines(speed_ups: Mapping[str, Mapping[int, float]]) -> Iterator[str]:
    yield "Speed-up over cuBLAS bf16, geometric mean of the shapes:"
    yield f"{'Tokens':<14}" + "".join(f"{count:>7}" for count in next(iter(speed_ups.values())))
    for name, means in speed_ups.items():
        yield f"{name:<14}" + "".join(f"{mean:>7.2f}" for mean in means.values())


def bench_serving(
    config: dict[str, Any], settings: list[dict[str, Any]], show: Callable[[str], None]
) -> dict[str, Any]:
    from nvfp4_linear.errors import NVFP4Error
    from weight_tools.gpu.serving import LOADS, STOCK, compare

    show("Tokens a second, and speed-up over vLLM's own NVFP4. Each engine takes a minute or two.")
    show("".join(f"{load!s:>16}" for load in LOADS))
    rates: dict[str, dict[str, float]] = {}
    failures = {}
    for name, result in compare(config, settings):
        if isinstance(result, str):
            failures[name] = result
            show(f"{name} did not run: {result}")
            continue
        rates[name] = result
        stock = rates.get(STOCK)
        cells = (
            f"{r:.0f}" + (f" ({r / stock[n]:.2f})" if stock else "") for n, r in result.items()
        )
        show("".join(f"{cell:>16}" for cell in cells) + f"  {name}")
    if not rates:
        raise NVFP4Error("No engine could serve the model; the reasons are above.")
    return {"tokens_a_second": rates, "failures": failures}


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
