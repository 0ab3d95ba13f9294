"""Quantize a model folder into a new one, holding one group of layers at a time."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from nvfp4_linear.checkpoint.base import Contents, Format
from nvfp4_linear.checkpoint.compressed_tensors import CompressedTensors
from nvfp4_linear.checkpoint.formats import FORMATS
from nvfp4_linear.checkpoint.headers import Spec
from nvfp4_linear.checkpoint.mxfp4 import exact_global_scale, recode
from nvfp4_linear.checkpoint.names import ignore_rules, is_head, is_kv_scale
from nvfp4_linear.checkpoint.native import Native
from nvfp4_linear.checkpoint.policy import by_reason, ignore_list
from nvfp4_linear.checkpoint.scheme import W4A16
from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.messages import first_few
from nvfp4_linear.quantize import absmax, global_scale_for, quantize, squared_error
from nvfp4_linear.weight import NVFP4Weight
from weight_tools.gpu.device import best_device, explaining_gpu_failures
from weight_tools.model.architecture import compare
from weight_tools.model.original import Original, OriginalConfig
from weight_tools.rewrite.engines import known_faults
from weight_tools.rewrite.export import (
    ROTARY_ORDER,
    AttentionScales,
    cannot_hold,
    constant_step,
    copy_step,
    has_rotary_pairs,
    new_config,
    obstacle,
)
from weight_tools.rewrite.include import included_layers, tied_heads, tied_table
from weight_tools.rewrite.plan import Budget, Plan, make_plan, most_sensitive
from weight_tools.rewrite.scales import Scales, cached_attentions
from weight_tools.storage.job import Job, Outcome, Step, Write, run_job
from weight_tools.storage.journal import TransientError
from weight_tools.storage.output import Output
from weight_tools.storage.reader import Listing, Reader, check_values
from weight_tools.storage.source import Source
from weight_tools.terminal import note

if TYPE_CHECKING:
    from weight_tools.calibration.gptq import BlockSequence

GPTQ = "gptq"
NOTHING_KEPT_WARNING = "No layer fits the budget of --keep-sensitive, so none was kept."
SMOOTHED_WARNING = (
    "Smoothing rescaled its channels, so LoRA adapters of the original do not fit it."
)
STALE_KV_REMEDY = (
    "Smoothing would spoil those of the source, so drop --activations fp4 and any --kv-cache."
)
GPU_WORKERS = 4  # a GPU outruns one thread's reading and writing


class Text(NamedTuple):
    """What to calibrate on."""

    path: Path | None = None  # None: the model writes the text, from `seed`
    tokens: int | None = None  # None: as many as suit the model
    seed: int = 0
    columns: tuple[str, ...] = ()  # none: those with the usual names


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
    input_scales: int  # how many layers have one
    smoothed_layers: int
    kv_cache: str | None


def quantize_checkpoint(
    model: str,
    output: Path | None = None,
    method: str = "search",
    ignore: Iterable[str] = (),
    *,
    include: Iterable[str] = (),
    format_name: str = Native.name,
    text: Text = OWN_TEXT,
    keep_sensitive: str | None = None,
    fp4_activations: bool = False,
    fp8_kv_cache: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
) -> Report:
    """Quantize `model`, a folder or a hub name. Cheap checks come before slow steps."""
    rules, wanted, target = ignore_rules(ignore), ignore_rules(include), FORMATS[format_name]
    budget = None if keep_sensitive is None else Budget.parse(keep_sensitive)
    needs_text = method == GPTQ or fp4_activations or fp8_kv_cache
    if text != OWN_TEXT and not needs_text and not budget:
        raise NVFP4Error(
            f"--method {method} uses no calibration text. Add --method {GPTQ}, or drop "
            "--calibration, --calibration-tokens and --seed."
        )
    source = Source.find(model)
    destination = Output(output or Path(f"{source.name}-nvfp4"), source.folder, overwrite)
    destination.check()
    config = OriginalConfig(source.folder, source.config_file)

    listing = source.listing() if dry_run and not budget else source.reader()
    original = Original.from_stored(config, listing.specs)
    original.include(included_layers(original, wanted, rules))
    plan = make_plan(original, rules)
    has_kv = any(map(is_kv_scale, original.attention_scales))
    is_stale = fp4_activations and has_kv  # smoothing changes V, which a lone K scale serves too
    remedy = STALE_KV_REMEDY if is_stale else "Drop --kv-cache."
    attentions = cached_attentions(original, remedy) if fp8_kv_cache or is_stale else []
    scales = Scales.foreseen(plan.layers if fp4_activations else [], attentions)
    device = best_device()
    quantizer = Quantizer(original, listing, scales, target, method, device)
    contents = quantizer.contents(plan)  # which may refuse
    misfits = _announced(_misfits(original, listing), dry_run)
    faults = [] if budget else _announced(known_faults(target, config.json, contents), dry_run)
    recipe, tokens = method, 0
    warnings: list[str] = []
    if budget or (needs_text and not dry_run):
        from weight_tools.calibration.calibrator import Calibrator  # needs transformers

        assert isinstance(listing, Reader)
        with explaining_gpu_failures("quantize"):
            calibrator = Calibrator(original, listing, device, *text)
            recipe, tokens = f"{method} on {calibrator.text_name}", calibrator.windows.numel()
            if budget:
                extra = budget.extra_bytes(quantizer.size(plan))
                kept = most_sensitive(calibrator.harm(), quantizer.savings(plan), extra)
                plan = make_plan(original, rules, kept)
                contents = quantizer.contents(plan)
                faults = _announced(known_faults(target, config.json, contents), dry_run)
                warnings += [] if kept else [NOTHING_KEPT_WARNING]
            if (fp4_activations or attentions) and not dry_run:
                scaled = dict.fromkeys(plan.layers if fp4_activations else [])
                scales = Scales(*calibrator.scales(scaled, attentions))
                quantizer = replace(quantizer, scales=scales)
                recipe += f" with {scales} after {original.smoothing.digest()}"
            if method == GPTQ:
                form = target(target.quantization_config(quantizer.contents(plan)))
                layers = [layer for layer in plan.layers if not original.is_mxfp4(layer)]
                gptq = calibrator.gptq(layers, destination.draft, form)
                quantizer = replace(quantizer, gptq=gptq)
        warnings += calibrator.warnings + [SMOOTHED_WARNING] * bool(original.smoothing.columns)
    contents = quantizer.contents(plan)
    job = Job(
        recipe=recipe,
        config=new_config(target, config.json, contents),
        other_json=target.other_files(contents),
        steps=list(quantizer.steps(plan)),
        warnings=warnings + misfits + faults,
        workers=GPU_WORKERS if device == "cuda" and method != GPTQ else 1,
    )
    with explaining_gpu_failures("quantize"):  # outside the job, which then keeps its draft
        outcome, figures = run_job(job, listing, destination, dry_run)
    if not dry_run:  # the last steps are those of the groups
        outcome.warnings.extend(_rounded_mxfp4(original, plan, figures[-len(plan.groups) :]))
    error, total = (sum(sums[at] for sums in figures if sums) for at in range(2))
    return Report(
        **vars(outcome),
        format=target.name,
        method=method,
        device=device,
        quantized_layers=len(plan.layers),
        layers=plan.layers,
        left_alone=by_reason(_still_in_floats(original, plan)),
        weight_error=None if dry_run else math.sqrt(error / total) if total else 0.0,
        calibration=str(text.path) if text.path else None,
        calibration_tokens=tokens,
        input_scales=sum(layer in scales.inputs for layer in plan.layers),
        smoothed_layers=len(original.smoothing.columns),
        kv_cache="fp8" if contents.has_kv_scales else None,
    )


def _misfits(model: Original, source: Listing) -> list[str]:
    """What is wrong with a source's list of tensors will be so with the result's."""
    if not (model.config.get("architectures") or source.is_mistral):
        return []
    comparison = compare(model.config, {name: spec.shape for name, spec in model.specs.items()})
    return [
        f"The result will not load, since {name} {comparison.faults[name]}."
        for name in comparison.fatal[:1]
    ]


def _announced(faults: list[str], dry_run: bool) -> list[str]:
    for fault in () if dry_run else faults:
        note(f"Warning: {fault}")
    return faults


def _still_in_floats(model: Original, plan: Plan) -> dict[str, str]:
    """A head that is tied to quantized embeddings is quantized with them."""
    is_shared = tied_table(model) in plan.layers
    return {n: why for n, why in plan.left_alone.items() if not (is_shared and is_head(n))}


def _rounded_mxfp4(model: Original, plan: Plan, figures: list[list[float]]) -> list[str]:
    groups = (group for group, (error, _) in zip(plan.groups, figures, strict=True) if error)
    if not (layers := [layer for group in groups if model.is_mxfp4(group[0]) for layer in group]):
        return []
    return [
        f"The MXFP4 scales of {first_few(layers)} span more than the 2^17 that E4M3 holds, so "
        "their smallest blocks were rounded. All other MXFP4 weights are exact."
    ]


@dataclass(frozen=True)
class Quantizer:
    """The steps that turn an original's tensors into a quantized checkpoint's."""

    model: Original
    source: Listing
    scales: Scales
    target: type[Format]
    method: str
    device: str
    gptq: "BlockSequence | None" = None

    @property
    def attention_scales(self) -> AttentionScales:
        stored = self.model.attention_scales
        return AttentionScales(self.target, stored, self.source, self.scales.kv)

    def contents(self, plan: Plan) -> Contents:
        """Refuses what the format cannot hold."""
        model, target, attention = self.model, self.target, self.attention_scales
        columns = {layer: model.shape(f"{layer}.weight")[1] for layer in plan.layers}
        found = {n: obstacle(target, W4A16, k, model.roles.get(n)) for n, k in columns.items()}
        if target is CompressedTensors:
            found |= {n: ROTARY_ORDER for n in columns if has_rotary_pairs(self.source, n)}
        if obstacles := {layer: reason for layer, reason in found.items() if reason}:
            remedy = f"Use --format {Native.name}, or leave such layers alone with --ignore."
            raise cannot_hold(target, obstacles, remedy)
        return Contents(
            schemes={layer: self.scales.scheme(layer) for layer in columns},
            in_features=columns,
            ignore=ignore_list({layer: model.roles[layer] for layer in plan.left_alone}),
            has_kv_scales=attention.has_kv,
            activations="auto-search" if self.scales.inputs else None,
            kv_by_head=attention.is_by_head,
        )

    def steps(self, plan: Plan) -> Iterator[Step]:
        """Copies come first: they are quick, and may find damage."""
        model, dropped = self.model, tied_heads(self.model, plan.layers, self.source)
        split_biases = [name for layer in plan.layers if (name := f"{layer}.bias") in model.views]
        views = [*split_biases, *(f"{layer}.weight" for layer in plan.layers)]
        not_copied = {model.views[name].tensor for name in views} | dropped
        for name, spec in model.specs.items():
            if name in model.encoded and name not in not_copied:
                yield Step({name: spec}, partial(self._widen, name))
            elif name in model.smoothing.vectors:
                yield constant_step(name, model.smoothing.vectors[name])
            elif name not in not_copied:
                yield copy_step(name, spec)
        yield from self.attention_scales.steps()
        for layer in filter(self.scales.inputs.__contains__, plan.layers):
            scale = self.target.stored_scale(torch.tensor(self.scales.inputs[layer]).float())
            yield constant_step(f"{layer}.{self.target.names.input_scale}", scale)
        for name in split_biases:
            spec = Spec(model.specs[model.views[name].tensor].dtype, model.shape(name))
            yield Step({name: spec}, partial(self._copy_view, name, spec))
        for group in plan.groups:
            outputs: dict[str, Spec] = {}
            for layer in group:
                outputs |= self.target.layer_specs(layer, W4A16, model.shape(f"{layer}.weight"))
            stage = f"Quantizing by {self.method} on {self.device}"
            block = self.gptq.block_name(group[0]) if self.gptq else None
            yield Step(outputs, partial(self._quantize, group), stage, block)

    def size(self, plan: Plan) -> int:
        """The bytes of all that the steps write."""
        steps = self.steps(plan)
        return sum(spec.nbytes for step in steps for spec in step.outputs.values())

    def savings(self, plan: Plan) -> dict[str, int]:
        """The bytes that quantizing each layer saves."""
        savings = {}
        for layer in plan.layers:
            shape = self.model.shape(name := f"{layer}.weight")
            before = Spec(self.model.specs[self.model.views[name].tensor].dtype, shape)
            after = self.target.layer_specs(layer, W4A16, shape).values()
            savings[layer] = before.nbytes - sum(spec.nbytes for spec in after)
        return savings

    def _widen(self, name: str, reader: Reader, write: Write) -> None:
        """An FP8 or MXFP4 matrix that is left alone goes back to the model's own type."""
        spec = self.model.specs[name]
        for expert in range(spec.shape[0]) if len(spec.shape) == 3 else [None]:
            values = self.model.read_stored(reader, name, expert).to(spec.dtype)
            write(name, check_values(name, spec, values))

    def _copy_view(self, name: str, spec: Spec, reader: Reader, write: Write) -> None:
        write(name, check_values(name, spec, self.model.read(reader, name)))

    def _quantize(self, group: list[str], reader: Reader, write: Write) -> tuple[float, float]:
        """Returns the sums of `squared_error`."""
        error = total = 0.0
        names = {layer: f"{layer}.weight" for layer in group}
        matrices = {n: self.model.read(reader, n).to(self.device) for n in names.values()}
        largest = torch.stack([absmax(m, self._described(n)) for n, m in matrices.items()])
        is_mxfp4 = all(map(self.model.is_mxfp4, group))
        scale = (exact_global_scale if is_mxfp4 else global_scale_for)(largest.max())
        for layer, name in names.items():
            matrix = matrices.pop(name).contiguous()
            weight = recode(matrix, scale) if is_mxfp4 else self._round(layer, matrix, scale)
            for leaf, tensor in self.target.stored_weight(weight).items():
                write(f"{layer}.{leaf}", tensor)
            layer_error, layer_total = squared_error(matrix, weight)
            error, total = error + layer_error, total + layer_total
        return error, total

    def _round(self, layer: str, matrix: Tensor, global_scale: Tensor) -> NVFP4Weight:
        if self.gptq is None:
            return quantize(matrix, self.method, global_scale)
        if layer in self.gptq and not self.model.is_mxfp4(layer):
            try:
                return self.gptq.weight(layer).to(self.device)
            except NVFP4Error as error:  # every weight was checked before the job began
                raise TransientError(str(error)) from None
        return quantize(matrix, "search", global_scale)

    def _described(self, name: str) -> str:
        """A layer's weight, in the source's own terms."""
        view = self.model.views[name]
        return name if view.expert is None else f"{name} (from {view.tensor})"
