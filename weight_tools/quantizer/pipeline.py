"""Quantize a model folder into a new one, holding one group of layers at a time."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from nvfp4_linear.checkpoint.base import Contents, Format
from nvfp4_linear.checkpoint.formats import FORMATS, read_format
from nvfp4_linear.checkpoint.names import ignore_rules
from nvfp4_linear.checkpoint.native import Native
from nvfp4_linear.checkpoint.scheme import W4A16
from nvfp4_linear.errors import NVFP4Error
from weight_tools.device import best_device, explaining_gpu_failures
from weight_tools.folder.job import Job, Outcome, run_job
from weight_tools.folder.output import Output
from weight_tools.folder.reader import Listing, Reader
from weight_tools.folder.source import Source
from weight_tools.model.export import cannot_hold, ignore_list, json_files, obstacle
from weight_tools.model.original import Original, OriginalConfig
from weight_tools.model.roles import Role, by_reason, layer_name
from weight_tools.model.views import moe_of
from weight_tools.quantizer.plan import Plan, make_plan
from weight_tools.quantizer.steps import Quantizer
from weight_tools.terminal import first_few

if TYPE_CHECKING:  # these need transformers, which the other methods do without
    from weight_tools.quantizer.calibration import Calibration

GPTQ = "gptq"
EXPERTS_WARNING = "This is a mixture of experts, whose checkpoints this release cannot serve yet."
GPU_WORKERS = 4  # a GPU outruns one thread's reading and writing


@dataclass(frozen=True)
class Text:
    """What to calibrate on."""

    path: Path | None = None  # None: the model writes the text, from `seed`
    tokens: int | None = None  # None: as many as suit the model
    seed: int = 0


OWN_TEXT = Text()


@dataclass(frozen=True, kw_only=True)
class Report(Outcome):
    format: str
    method: str
    device: str
    quantized_layers: int
    layers: list[str]
    left_alone: dict[str, list[str]]  # layers, by reason
    weight_error: float | None  # |quantized - original| / |original|; None in a dry run
    calibration: str | None  # the file, if there was one
    calibration_tokens: int  # 0 if the model was not run


def quantize_checkpoint(
    model: str,
    output: Path | None = None,
    method: str = "search",
    ignore: Iterable[str] = (),
    *,
    format_name: str = Native.name,
    text: Text = OWN_TEXT,
    overwrite: bool = False,
    dry_run: bool = False,
) -> Report:
    """Quantize `model`, a folder or a hub name. Cheap checks come before slow steps."""
    rules, target = ignore_rules(ignore), FORMATS[format_name]
    if text != OWN_TEXT and method != GPTQ:
        raise NVFP4Error(
            f"--method {method} uses no calibration text. Add --method {GPTQ}, or drop "
            "--calibration, --calibration-tokens and --seed."
        )
    source = Source.find(model)
    destination = Output(output or Path(f"{source.name}-nvfp4"), source.folder, overwrite)
    destination.check()
    config = OriginalConfig(source.folder)

    listing = source.listing() if dry_run else source.reader()
    original = Original.from_stored(config, listing.specs)
    plan = make_plan(original, rules)
    contents = _contents(original, plan, target)
    device, tied = best_device(), _tied_heads(original, listing)
    quantizer = Quantizer(original, target, method, device)
    label, calibration = f"Quantizing by {method} on {device}", None
    has_experts = any(map(moe_of, original.roles)) or Role.FUSED_EXPERTS in original.roles.values()
    warnings = [EXPERTS_WARNING] if has_experts else []
    if method == GPTQ and not dry_run:
        assert isinstance(listing, Reader)
        with explaining_gpu_failures("quantize"):
            calibration = _calibrate(original, listing, device, text)
            quantizer = _with_gptq(quantizer, calibration, plan, destination, contents)
        label += f", text {calibration.digest}"
        warnings += [*calibration.warnings, *_uncalibrated(quantizer, plan)]
    job = Job(
        label=label,
        json_files=json_files(target, config.json, contents),
        steps=list(quantizer.steps(plan, tied)),
        warnings=warnings,
        workers=GPU_WORKERS if device == "cuda" and method != GPTQ else 1,
    )
    outcome, figures = run_job(job, listing, destination, dry_run)
    error, total = (sum(sums[at] for sums in figures if sums) for at in range(2))
    return Report(
        **vars(outcome),
        format=target.name,
        method=method,
        device=device,
        quantized_layers=len(plan.layers),
        layers=plan.layers,
        left_alone=by_reason(plan.left_alone),
        weight_error=None if dry_run else math.sqrt(error / total) if total else 0.0,
        calibration=str(text.path) if text.path else None,
        calibration_tokens=calibration.windows.numel() if calibration else 0,
    )


def _calibrate(original: Original, reader: Reader, device: str, text: Text) -> "Calibration":
    from weight_tools.quantizer.calibration import Calibration

    return Calibration.prepare(original, reader, device, text.path, text.tokens, text.seed)


def _with_gptq(
    quantizer: Quantizer, calibration: "Calibration", plan: Plan, output: Output, contents: Contents
) -> Quantizer:
    from weight_tools.quantizer.sequence import BlockSequence

    form = read_format(quantizer.target.quantization_config(contents))
    gptq = BlockSequence(calibration.streamer, calibration.windows, plan.layers, output.draft, form)
    return replace(quantizer, gptq=gptq)


def _uncalibrated(quantizer: Quantizer, plan: Plan) -> list[str]:
    unused = [layer for layer in plan.layers if quantizer.gptq and layer not in quantizer.gptq]
    warning = f"No text passes through {first_few(unused)}, so they were quantized by search."
    return [warning] if unused else []


def _contents(model: Original, plan: Plan, target: type[Format]) -> Contents:
    columns = {layer: model.shape(f"{layer}.weight")[1] for layer in plan.layers}
    found = {n: obstacle(target, W4A16, k, model.roles.get(n)) for n, k in columns.items()}
    if obstacles := {layer: reason for layer, reason in found.items() if reason}:
        remedy = f"Use --format {Native.name}, or leave such layers alone with --ignore."
        raise cannot_hold(target, obstacles, remedy)
    return Contents(
        schemes=dict.fromkeys(columns, W4A16),
        in_features=columns,
        ignore=ignore_list({layer: model.roles[layer] for layer in plan.left_alone}),
        has_kv_scales=bool(model.kv_scales),
    )


def _tied_heads(model: Original, listing: Listing) -> set[str]:
    """A .bin file names tied embeddings twice, where safetensors would hold them once."""
    if not model.config.get("tie_word_embeddings", True):
        return set()
    return {name for name in listing.tied if layer_name(name).endswith("lm_head")}
