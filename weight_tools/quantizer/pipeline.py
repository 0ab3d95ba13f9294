"""Quantize a model folder into a new one, holding one group of layers at a time."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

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
from weight_tools.model.roles import by_reason, layer_name
from weight_tools.quantizer.budget import Budget
from weight_tools.quantizer.plan import Plan, make_plan, most_sensitive
from weight_tools.quantizer.steps import Quantizer

GPTQ = "gptq"
NOTHING_KEPT_WARNING = "No layer fits the budget of --keep-sensitive, so none was kept."
GPU_WORKERS = 4  # a GPU outruns one thread's reading and writing


class Text(NamedTuple):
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
    keep_sensitive: str | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
) -> Report:
    """Quantize `model`, a folder or a hub name. Cheap checks come before slow steps."""
    rules, target = ignore_rules(ignore), FORMATS[format_name]
    budget = None if keep_sensitive is None else Budget.parse(keep_sensitive)
    if text != OWN_TEXT and method != GPTQ and not budget:
        raise NVFP4Error(
            f"--method {method} uses no calibration text. Add --method {GPTQ}, or drop "
            "--calibration, --calibration-tokens and --seed."
        )
    source = Source.find(model)
    destination = Output(output or Path(f"{source.name}-nvfp4"), source.folder, overwrite)
    destination.check()
    config = OriginalConfig(source.folder)

    listing = source.listing() if dry_run and not budget else source.reader()
    original = Original.from_stored(config, listing.specs)
    plan = make_plan(original, rules)
    contents = _contents(original, plan, target)
    device, tied = best_device(), _tied_heads(original, listing)
    quantizer = Quantizer(original, target, method, device)
    label, tokens = f"Quantizing by {method} on {device}", 0
    warnings: list[str] = []
    if budget or (method == GPTQ and not dry_run):
        from weight_tools.quantizer.calibration import Calibration  # only this needs transformers

        assert isinstance(listing, Reader)
        with explaining_gpu_failures("quantize"):
            calibration = Calibration(original, listing, device, *text)
            if budget:
                extra = budget.extra_bytes(quantizer.size(plan, tied))
                kept = most_sensitive(calibration.harm(), quantizer.savings(plan), extra)
                plan = make_plan(original, rules, kept)
                contents = _contents(original, plan, target)
                warnings += [] if kept else [NOTHING_KEPT_WARNING]
            if method == GPTQ:
                form = read_format(target.quantization_config(contents))
                gptq = calibration.gptq(plan.layers, destination.draft, form)
                quantizer = replace(quantizer, gptq=gptq)
        label, tokens = f"{label}, text {calibration.digest}", calibration.windows.numel()
        warnings += calibration.warnings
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
        calibration_tokens=tokens,
    )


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
