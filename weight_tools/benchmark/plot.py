"""Speed-up against the number of tokens, as a picture."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from nvfp4_linear.errors import NVFP4Error
from weight_tools.benchmark.contenders import CUBLAS
from weight_tools.benchmark.results import Measurement, speed_ups

_SUFFIXES = (".png", ".svg", ".pdf")


def check_plot_path(path: Path) -> None:
    """Refuse now what would otherwise fail after minutes of measuring."""
    if path.suffix.lower() not in _SUFFIXES or not path.parent.is_dir() or path.is_dir():
        raise NVFP4Error(
            f"--plot is {path}; expected a {' or '.join(_SUFFIXES)} file in an existing folder."
        )
    if find_spec("matplotlib") is None:
        raise NVFP4Error("--plot needs matplotlib: pip install 'nvfp4-tl[plot]'.")


def plot(measurements: Sequence[Measurement], gpu: str, path: Path) -> None:
    from matplotlib.figure import Figure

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
