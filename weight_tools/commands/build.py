"""`weight_tools build`: its options and its report."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from weight_tools.commands.common import AsJson, Dtype, row, show

if TYPE_CHECKING:
    from weight_tools.gpu.precompile import Report


def build(
    arch: Annotated[
        str,
        typer.Option(
            "--arch", metavar="ARCH", help="Such as sm_89, sm_90a, sm_120a, sm_121a or gfx942."
        ),
    ],
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="DIR", help="For the .cubin or .hsaco files.")
    ],
    dtype: Annotated[
        Dtype | None, typer.Option(help="Build only for this type of input.  [default: both]")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Compile every kernel that would be used on a GPU. Needs no GPU."""
    from weight_tools.gpu.precompile import build_for

    report = build_for(arch, output, [each.value for each in Dtype if dtype in (None, each)])
    show(as_json, asdict(report), _lines(report))


def _lines(report: "Report") -> Iterator[str]:
    yield f"Built {len(report.files)} kernels for {report.arch} into {report.output}"
    if report.arch != report.requested_arch:
        why = f"{report.requested_arch} lacks the chip's own instructions"
        yield row("Target", f"{report.arch}, because {why}")
    for setting, backend in report.backends.items():
        yield row(setting, f"the {backend} backend")
    yield row("Kernel cache", f"{report.cache} holds them too")
