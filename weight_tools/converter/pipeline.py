"""Convert a quantized model folder into a new one, holding one layer at a time."""

from dataclasses import dataclass
from pathlib import Path

from nvfp4_linear.checkpoint.formats import FORMATS
from weight_tools.converter.to_bf16 import bf16_job
from weight_tools.converter.to_format import format_job
from weight_tools.folder.job import Outcome, run_job
from weight_tools.folder.output import Output
from weight_tools.folder.source import Source
from weight_tools.model.checkpoint import Checkpoint


@dataclass(frozen=True, kw_only=True)
class Report(Outcome):
    source_format: str
    format: str
    converted_layers: int


def convert_checkpoint(
    model: str, output: Path, format_name: str, *, overwrite: bool = False, dry_run: bool = False
) -> Report:
    """Convert `model`, a folder or a hub name, to one of FORMATS or else to bfloat16."""
    source = Source.find(model)
    destination = Output(output, source.folder, overwrite)
    destination.check()
    checkpoint = Checkpoint.open(source)
    checkpoint.check()
    target = FORMATS.get(format_name)
    job = format_job(checkpoint, target) if target else bf16_job(checkpoint)
    outcome, _ = run_job(job, checkpoint.reader, destination, dry_run)
    return Report(
        **vars(outcome),
        source_format=checkpoint.format.name,
        format=format_name,
        converted_layers=len(checkpoint.layers),
    )
