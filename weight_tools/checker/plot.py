"""The error by layer, as bars for a terminal or as a picture."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from statistics import fmean

from nvfp4_linear.errors import NVFP4Error
from weight_tools.terminal import plain

BAR_WIDTH = 30
SUFFIXES = ".png", ".svg", ".pdf"


def bars(errors: Mapping[str, float]) -> Iterator[str]:
    width, largest = max(map(len, errors)), max(errors.values()) or 1
    for layer, error in errors.items():
        yield f"{layer:{width}}  {error:.4f}  {'#' * round(BAR_WIDTH * error / largest)}"


def check_picture(path: Path) -> None:
    """Refuse before the slow comparison what `draw` would refuse after it."""
    if path.suffix.lower() not in SUFFIXES or not path.parent.is_dir():
        raise NVFP4Error(
            f"--plot {path} cannot be written; expected a name that ends in "
            f"{' or '.join(SUFFIXES)}, in a folder that exists."
        )
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise NVFP4Error("--plot needs matplotlib. Run `pip install matplotlib`.") from None


def draw(errors: Mapping[str, float], path: Path) -> None:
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
