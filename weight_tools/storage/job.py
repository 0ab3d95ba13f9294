"""Write a new model folder from an old one, in steps that can be resumed."""

import hashlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from nvfp4_linear.checkpoint.files import write_json
from nvfp4_linear.checkpoint.headers import Spec
from nvfp4_linear.checkpoint.shards import CONSOLIDATED, SAFETENSORS, config_file
from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.messages import first_few
from weight_tools import package_version
from weight_tools.storage.journal import Entry, Journal, TransientError
from weight_tools.storage.output import Output
from weight_tools.storage.reader import Listing, Reader
from weight_tools.storage.side_files import copy_files, find_side_files
from weight_tools.storage.writer import Writer, files_size
from weight_tools.terminal import progress

Write = Callable[[str, Tensor], None]


@dataclass(frozen=True)
class Step:
    """Writes all of `outputs`, depends on no other step, and may return figures for the report."""

    outputs: dict[str, Spec]
    run: Callable[[Reader, Write], Sequence[float] | None]
    stage: str = "Copying"  # for showing progress, as is the next
    part: str | None = None  # of the model, if its first step does the work of all the others

    @property
    def layers(self) -> list[str]:
        return [*dict.fromkeys(name.rpartition(".")[0] or name for name in self.outputs)]


@dataclass(frozen=True)
class Job:
    recipe: str  # every option that bears on the values, and that the other fields do not show
    steps: list[Step]
    config: dict[str, Any]  # written under the name that the source's has
    other_json: dict[str, dict[str, Any]] = field(default_factory=dict)  # by file name
    warnings: list[str] = field(default_factory=list)
    workers: int = 1

    @property
    def outputs(self) -> dict[str, Spec]:
        return {name: spec for step in self.steps for name, spec in step.outputs.items()}


@dataclass(frozen=True)
class Outcome:
    """What any command that writes a model reports."""

    output: str
    dry_run: bool
    files_not_copied: list[str]
    warnings: list[str]
    bytes_before: int  # of the weight files
    bytes_after: int
    resumed_steps: int = 0


def run_job(
    job: Job, source: Listing, output: Output, dry_run: bool
) -> tuple[Outcome, list[list[float]]]:
    """Write the folder, or only foretell it. Also gives each step's figures."""
    side_files = find_side_files(source.folder, source.shards, source.container)
    size = files_size(job.outputs)
    side_size = sum((source.folder / name).stat().st_size for name in side_files.wanted)
    shortage = output.shortage(size + side_size)
    outcome = Outcome(
        output=str(output.path) if output.path.is_absolute() else f"./{output.path}",
        dry_run=dry_run,
        files_not_copied=side_files.unwanted,
        warnings=[*job.warnings, shortage] if shortage else job.warnings,
        bytes_before=source.nbytes,
        bytes_after=size,
    )
    if dry_run:
        return outcome, []
    if shortage:
        raise NVFP4Error(shortage)

    assert isinstance(source, Reader)
    with output.staged(_fingerprint(job, source, side_files.wanted)) as journal:
        config = output.draft / config_file(source.folder).name
        config.unlink(missing_ok=True)
        copy_files(side_files.wanted, source.folder, output.draft)
        writer = Writer(
            output.draft, job.outputs, CONSOLIDATED if source.is_mistral else SAFETENSORS
        )
        done = {step for step, entry in journal.entries.items() if writer.adopt(entry.checksums)}
        try:
            _run_steps(job, done, source, writer, journal)
        except NVFP4Error as error:
            if not isinstance(error, TransientError):
                journal.clear()  # a value in the source is bad, and mending it makes a new job
            raise
        writer.finish()
        source.stamps.check()
        output.flush()
        for name, content in job.other_json.items():
            write_json(output.draft / name, content)
        write_json(config, job.config)
    figures = [entry.figures for _, entry in sorted(journal.entries.items())]
    warnings = [*job.warnings]
    if output.set_aside:
        warnings.append(
            "Files that do not belong with the new model were moved, to "
            f"{first_few([str(path) for path in output.set_aside])}."
        )
    return replace(outcome, resumed_steps=len(done), warnings=warnings), figures


def _run_steps(job: Job, done: set[int], reader: Reader, writer: Writer, journal: Journal) -> None:
    def run(number: int) -> Entry:
        step = job.steps[number]
        figures = step.run(reader, writer.write) or ()
        return Entry(number, {name: writer.checksums[name] for name in step.outputs}, [*figures])

    def count(numbers: Iterable[int]) -> int:
        return sum(len(job.steps[number].layers) for number in numbers)

    def part(number: int) -> str:
        return job.steps[number].part or job.steps[number].layers[0]

    pool = ThreadPoolExecutor(job.workers)
    try:
        for stage, group in itertools.groupby(range(len(job.steps)), lambda n: job.steps[n].stage):
            numbers = list(group)
            waiting = [number for number in numbers if number not in done]
            entries = (pool.map if job.workers > 1 else map)(run, waiting)
            with progress(stage, count(numbers), "layer", count(done & {*numbers})) as advance:
                for name, its_numbers in itertools.groupby(waiting, part):
                    advance(0, name)
                    steps = list(its_numbers)
                    for entry in itertools.islice(entries, len(steps)):
                        journal.add(entry)
                    advance(count(steps))
    finally:
        pool.shutdown(cancel_futures=True)


def _fingerprint(job: Job, source: Reader, side_files: list[str]) -> str:
    """Equal for two runs only if one may keep the other's steps. The device may differ."""
    # A ctime also changes with the permissions, or the machine. And container images give every
    # file the same mtime, so some values are compared as well.
    files = [
        (path.resolve(), x and (x.size, x.modified)) for path, x in sorted(source.stamps.of.items())
    ]
    plan = job.recipe, [step.outputs for step in job.steps], job.config, job.other_json
    facts = files, source.sample(), side_files, plan, package_version("nvfp4-tl"), torch.__version__
    return hashlib.sha256(ascii(facts).encode()).hexdigest()
