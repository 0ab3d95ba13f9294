"""`weight_tools doctor`: its options and its report."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal

from weight_tools.commands.common import AsJson, Dtype, row, show

if TYPE_CHECKING:
    from weight_tools.gpu.diagnosis import DeviceState, Report


def doctor(
    dtype: Annotated[
        Dtype, typer.Option(help="Check the kernels for this type of input.")
    ] = Dtype.BFLOAT16,
    timeout: Annotated[
        int, typer.Option(metavar="SECONDS", min=1, help="For each check, compiling included.")
    ] = 600,
    as_json: AsJson = False,
) -> None:
    """Check the installation, and each backend on this GPU. Exits with 1 on any problem."""
    from weight_tools.gpu.diagnosis import diagnose

    report = diagnose(dtype.value, timeout)
    show(as_json, {"ok": not report.problems} | asdict(report), diagnosis_lines(report))
    if report.problems:
        raise typer.Exit(1)


def diagnosis_lines(report: "Report") -> Iterator[str]:
    machine = report.machine
    yield f"Python {machine.python} on {machine.platform}"
    yield row("GPU driver", machine.driver or "not found")
    for name, version in machine.packages.items():
        yield row(name.removeprefix("apache-"), version or "not installed")
    for name, found in machine.compilers.items():
        yield row(name, found or "not found")
    yield row("Kernel cache", machine.kernel_cache)
    for device in report.devices:
        yield from _device_lines(device)
    count = len(report.problems)
    yield f"{count} {'problem' if count == 1 else 'problems'}" if count else "No problem was found"
    for problem in report.problems:
        yield row("Problem", f"{problem.subject}: {problem.cause}")
        yield row("Remedy", problem.remedy)


def _device_lines(state: "DeviceState") -> Iterator[str]:
    device = state.device
    yield f"{device.device}: {device.name} ({device.arch}, {decimal(device.memory_bytes)})"
    for name, backend in state.backends.items():
        outcomes = (f"{setting} {outcome}" for setting, outcome in backend.settings.items())
        yield row(name, ", ".join(outcomes) or str(backend.objection).removeprefix(f"{name} "))
    yield row(
        "Chosen", ", ".join(f"{name} for {setting}" for setting, name in state.chosen.items())
    )
