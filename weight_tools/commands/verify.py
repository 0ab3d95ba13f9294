"""`weight_tools verify`: its options and its report."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING

import typer

from weight_tools.commands.common import AsJson, Checkpoint, row, show

if TYPE_CHECKING:
    from weight_tools.model.faults import Verdict


def verify(path: Checkpoint, as_json: AsJson = False) -> None:
    """Check every tensor's presence, shape, type and values. Exits with 1 on any fault."""
    from weight_tools.model.faults import verify_checkpoint

    verdict = verify_checkpoint(path)
    show(as_json, {"ok": not verdict.faults} | asdict(verdict), _lines(verdict))
    if verdict.faults:
        raise typer.Exit(1)


def _lines(verdict: "Verdict") -> Iterator[str]:
    if count := len(verdict.faults):
        yield f"{verdict.path} has {count} {'fault' if count == 1 else 'faults'}"
    else:
        yield f"{verdict.path} is sound: {verdict.tensors} tensors in the {verdict.format} format"
    yield from (row("Fault", fault.message) for fault in verdict.faults)
    yield from (row("Warning", warning) for warning in verdict.warnings)
