"""Quantize a model folder into a new one, holding one group of layers at a time."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch

from nvfp4_linear.checkpoint.base import Contents, Format
from nvfp4_linear.checkpoint.formats import FORMATS
from nvfp4_linear.checkpoint.names import ignore_rules
from nvfp4_linear.checkpoint.native import Native
from nvfp4_linear.checkpoint.scheme import W4A16
from weight_tools.folder.job import Job, Outcome, run_job
from weight_tools.folder.output import Output
from weight_tools.folder.reader import Listing
from weight_tools.folder.source import Source
from weight_tools.model.export import cannot_hold, ignore_list, json_files, obstacle
from weight_tools.model.original import Original, OriginalConfig
from weight_tools.model.roles import Role, by_reason, layer_name
from weight_tools.model.views import moe_of
from weight_tools.quantizer.plan import Plan, make_plan
from weight_tools.quantizer.steps import Quantizer

EXPERTS_WARNING = "This is a mixture of experts, whose checkpoints this release cannot serve yet."
GPU_WORKERS = 4  # a GPU outruns one thread's reading and writing


@dataclass(frozen=True, kw_only=True)
class Report(Outcome):
    format: str
    method: str
    device: str
    quantized_layers: int
    layers: list[str]
    left_alone: dict[str, list[str]]  # layers, by reason
    weight_error: float | None  # |quantized - original| / |original|; None in a dry run


def quantize_checkpoint(
    model: str,
    output: Path | None = None,
    method: str = "search",
    ignore: Iterable[str] = (),
    *,
    format_name: str = Native.name,
    overwrite: bool = False,
    dry_run: bool = False,
) -> Report:
    """Quantize `model`, a folder or a hub name. Cheap checks come before slow steps."""
    rules, target = ignore_rules(ignore), FORMATS[format_name]
    source = Source.find(model)
    destination = Output(output or Path(f"{source.name}-nvfp4"), source.folder, overwrite)
    destination.check()
    config = OriginalConfig(source.folder)

    listing = source.listing() if dry_run else source.reader()
    original = Original.from_stored(config, listing.specs)
    plan = make_plan(original, rules)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    quantizer = Quantizer(original, target, method, device)
    has_experts = any(map(moe_of, original.roles)) or Role.FUSED_EXPERTS in original.roles.values()
    job = Job(
        label=f"Quantizing by {method} on {device}",
        json_files=json_files(target, config.json, _contents(original, plan, target)),
        steps=list(quantizer.steps(plan, _tied_heads(original, listing))),
        warnings=[EXPERTS_WARNING] if has_experts else [],
        workers=GPU_WORKERS if device == "cuda" else 1,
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
