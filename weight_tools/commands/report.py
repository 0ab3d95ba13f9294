"""`weight_tools report`: all that `doctor` and `bench` can tell of a GPU, in one file."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from weight_tools.commands.bench import bench_serving, speed_up_lines
from weight_tools.commands.doctor import diagnosis_lines
from weight_tools.terminal import plain

if TYPE_CHECKING:
    from weight_tools.gpu.diagnosis import Report

_PATIENCE = 1800  # seconds for one step, compiling included
# Qwen3-8B with a few of its layers, which fits on a GPU of 8 GB.
_MODEL = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "num_hidden_layers": 8,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 32768,
}


def report(
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="Must not exist yet.")
    ] = Path("nvfp4_tl-report.json"),
) -> None:
    """Check and time the kernels on this GPU, and write a report to send in."""
    from nvfp4_linear.errors import NVFP4Error
    from weight_tools.gpu.diagnosis import diagnose

    if output.exists() or not output.parent.is_dir():
        raise NVFP4Error(f"--output is {output}; expected a new file in an existing folder.")
    diagnosis = diagnose("bfloat16", _PATIENCE)
    findings = {}
    for name, finding in _findings(diagnosis):
        findings[name] = finding
        output.write_text(json.dumps(findings, indent=2))  # so that an interrupted run leaves some
    _show(f"Wrote {output}. It holds paths from this machine; read it before you send it.")
    if diagnosis.problems or any("failure" in finding for finding in findings.values()):
        raise typer.Exit(1)


def _findings(diagnosis: "Report") -> Iterator[tuple[str, dict[str, Any]]]:
    """A step that fails is a finding too."""
    from nvfp4_linear.errors import NVFP4Error
    from weight_tools.gpu import probes
    from weight_tools.gpu.isolation import isolated

    _show(*diagnosis_lines(diagnosis))
    yield "doctor", asdict(diagnosis)
    if not diagnosis.gpus:
        _show("There is no GPU to time.")
        return
    for activations in ("auto", "a16"):
        _show(f"Timing Llama 3.1 8B's linears with activations={activations}")
        outcome = isolated(probes.time_linears, activations, seconds=_PATIENCE)
        _show(
            *([outcome.failure] if outcome.failure else speed_up_lines(outcome.value["speed_ups"]))
        )
        yield f"linears_{activations}", asdict(outcome) if outcome.failure else outcome.value
    try:
        yield "serving", bench_serving(_MODEL, [{}], _show)
    except NVFP4Error as error:
        _show(str(error))
        yield "serving", {"failure": str(error)}


def _show(*lines: str) -> None:
    print(*map(plain, lines), sep="\n", flush=True)
