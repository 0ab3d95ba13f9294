"""Convert a quantized model folder into a new one, holding one layer at a time.

Between quantized formats, codes and block scales keep their bits. A bfloat16 model is laid out as
transformers loads it.
"""

import itertools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from nvfp4_linear.checkpoint.base import FP8_BY_HEAD, Contents, Format
from nvfp4_linear.checkpoint.compressed_tensors import CompressedTensors
from nvfp4_linear.checkpoint.experts import View, released_name, split_experts, stacked_specs
from nvfp4_linear.checkpoint.formats import FORMATS
from nvfp4_linear.checkpoint.headers import Spec
from nvfp4_linear.checkpoint.layer import Layer, misfit
from nvfp4_linear.checkpoint.names import layer_name
from nvfp4_linear.checkpoint.native import Native
from nvfp4_linear.checkpoint.policy import Role, ignore_list
from nvfp4_linear.checkpoint.scheme import W4A16, Storage
from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.messages import first_few
from nvfp4_linear.precision import precision_of
from weight_tools.model.checkpoint import Checkpoint
from weight_tools.model.faults import check_headers, stray_tensors
from weight_tools.model.settings import in_bfloat16, model_dtype, unquantized
from weight_tools.rewrite.engines import known_faults
from weight_tools.rewrite.export import (
    ROTARY_ORDER,
    AttentionScales,
    cannot_hold,
    copy_step,
    has_rotary_pairs,
    new_config,
    obstacle,
)
from weight_tools.storage.job import Job, Outcome, Step, Write, run_job
from weight_tools.storage.output import Output
from weight_tools.storage.reader import Reader, check_values, checked_pieces
from weight_tools.storage.source import Source

_OTHER_FORMAT = "Serve the checkpoint as it is, or choose another --format; bf16 holds everything."


@dataclass(frozen=True, kw_only=True)
class Report(Outcome):
    source_format: str
    format: str
    converted_layers: int


def convert_checkpoint(
    model: str,
    output: Path,
    format_name: str,
    *,
    drop_strays: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
) -> Report:
    """Convert `model`, a folder or a hub name, to one of FORMATS or else to bfloat16."""
    source = Source.find(model)
    destination = Output(output, source.folder, overwrite)
    destination.check()
    checkpoint = Checkpoint.open(source, needs_values=not dry_run)
    warnings = []
    if drop_strays and (strays := dict.fromkeys(stray_tensors(checkpoint))):
        checkpoint = Checkpoint.open(source, needs_values=not dry_run, without=strays)
        warnings.append(f"Left out {first_few([*strays])}, for which the model has no place.")
    warnings += check_headers(checkpoint)
    target = FORMATS.get(format_name)
    for layer in checkpoint.layers.values():
        is_reordered = layer.is_packed != (target is CompressedTensors)
        if (
            is_reordered
            and layer.parts.global_scale
            and has_rotary_pairs(checkpoint.listing, layer.name)
        ):
            raise NVFP4Error(
                f"{layer.name} cannot be converted: {ROTARY_ORDER}. Serve it as it is."
            )
    job = _format_job(checkpoint, target) if target else _bf16_job(checkpoint)
    outcome, _ = run_job(job, checkpoint.listing, destination, dry_run)
    outcome.warnings.extend(warnings)
    return Report(
        **vars(outcome),
        source_format=checkpoint.format.name,
        format=format_name,
        converted_layers=len(checkpoint.layers),
    )


def _format_job(source: Checkpoint, target: type[Format]) -> Job:
    _refuse_losses(source, target)
    scales = AttentionScales(target, source.index.attention_scales, source.listing)
    contents = Contents(
        schemes={name: layer.scheme for name, layer in source.layers.items()},
        in_features={name: layer.shape[1] for name, layer in source.layers.items()},
        ignore=ignore_list(source.left_alone),
        has_kv_scales=scales.has_kv,
        kv_by_head=scales.is_by_head,
        activations=_activations(source),
    )
    steps = [copy_step(name, source.listing.specs[name]) for name in source.index.plain]
    steps += scales.steps()
    steps += [_layer_step(source, target, layer) for layer in source.layers.values()]
    warnings = known_faults(target, source.config, contents)
    if target is not Native and not isinstance(source.listing, Reader):
        warnings.append(f"Headers do not show unequal global scales, which {target.name} refuses.")
    if source.index.description.kv_cache and not scales.has_kv:
        warnings.append("The source asks for an FP8 KV cache but has no scales; this one does not.")
    precision = precision_of(contents.activations or "auto")
    if precision in ("fp8", "fp4") and target is not Native:
        warnings.append(f"{target.name} has no place for activations={precision}.")
    if unreached := [n for n, x in source.layers.items() if _borrows_input_scale(target, x)]:
        warnings.append(f"{first_few(unreached)} had no input scale, and got their peers' largest.")
    config = new_config(target, source.config, contents)
    return Job(target.name, steps, config, target.other_files(contents), warnings)


def _refuse_losses(source: Checkpoint, target: type[Format]) -> None:
    obstacles = {}
    for name, layer in source.layers.items():
        if reason := obstacle(target, layer.scheme, layer.shape[1], source.index.roles.get(name)):
            obstacles[name] = reason
        elif target is CompressedTensors and layer.scheme == W4A16 and layer.parts.input_scale:
            obstacles[name] = "it has an input scale, yet its activations are not quantized"
    has_values = isinstance(source.listing, Reader)
    for group in source.unequal_global_scales() if target is not Native and has_values else []:
        obstacles[group[0]] = (
            f"its global scale is not that of {first_few(group[1:])}, and that format's kernels "
            "use one for all of them"
        )
    if obstacles:
        raise cannot_hold(target, obstacles, _OTHER_FORMAT)
    if (cache := source.index.description.kv_cache) not in (None, "FP8", FP8_BY_HEAD):
        raise NVFP4Error(
            f"{source.listing.folder} has a KV cache in {cache}; only one in FP8 can be converted. "
            + _OTHER_FORMAT
        )


def _activations(source: Checkpoint) -> str | None:
    """Our default setting. Another tool's weight-only checkpoint stays weight-only."""
    if isinstance(form := source.index.description, Native):
        return form.config.setting
    return "a16" if all(layer.scheme == W4A16 for layer in source.layers.values()) else None


def _borrows_input_scale(target: type[Format], layer: Layer) -> bool:
    """Other engines need one even for an expert that calibration never reached."""
    is_static = layer.scheme.activations == "static"
    return is_static and not layer.parts.input_scale and target is not Native


def _layer_step(source: Checkpoint, target: type[Format], layer: Layer) -> Step:
    outputs = target.layer_specs(layer.name, layer.scheme, layer.shape)
    input_name = f"{layer.name}.{target.input_scale_name(layer.scheme)}"
    if layer.parts.input_scale or _borrows_input_scale(target, layer):
        outputs[input_name] = Spec(torch.float32, target.scalar_shape)

    def run(reader: Reader, write: Write) -> None:
        if is_nvfp4 := layer.scheme.storage == Storage.NVFP4:
            for leaf, tensor in target.stored_weight(layer.nvfp4(reader.read)).items():
                write(f"{layer.name}.{leaf}", tensor)
        else:
            for piece in checked_pieces(reader, layer.parts.weight):
                write(f"{layer.name}.weight", piece)
            scales = layer.tile_scales(reader.read(str(layer.parts.scales)))
            write(f"{layer.name}.weight_scale", target.stored_tile_scales(layer.scheme, scales))
        if input_name in outputs:
            scale = source.input_scale(layer.name) or source.input_scale_of_peers(layer.name)
            write(input_name, target.stored_scale(scale) if is_nvfp4 else scale)

    return Step(outputs, run, f"Converting to {target.name}")


def _bf16_job(source: Checkpoint) -> Job:
    """A tensor that the model keeps in another type than its own, as some do a router, stays so."""
    own_dtype = model_dtype(source.config) or torch.float32
    singles = {
        name: Spec(torch.bfloat16, spec.shape) if spec.dtype == own_dtype else spec
        for name, spec in ((name, source.listing.specs[name]) for name in source.index.plain)
    }
    singles |= {f"{n}.weight": Spec(torch.bfloat16, x.shape) for n, x in source.layers.items()}

    outputs = stacked_specs(source.config, singles)
    views = split_experts(source.config, outputs)
    for name, view in views.items():
        expected = view.spec(outputs[view.tensor]).shape
        if name not in singles or singles[name].shape != expected:
            raise misfit(name, singles.get(name), f"{list(expected)} like the rest")
    for layer, role in source.index.roles.items():
        name, tensor = f"{layer}.weight", f"{released_name(source.config, layer)}.weight"
        if name not in views and (layer in source.layers or tensor != name):
            is_conv1d = role == Role.CONV1D
            views[name] = View(tensor, transposed=is_conv1d)
            outputs[tensor] = Spec(torch.bfloat16, views[name].spec(singles[name]).shape)

    parts: dict[str, dict[str, View]] = defaultdict(dict)
    for name, view in views.items():
        parts[view.tensor][name] = view
    steps = [copy_step(name, spec) for name, spec in singles.items() if name not in views]
    for tensor, its_views in parts.items():
        spec = outputs[tensor]
        run = partial(_assemble, source, spec, its_views)
        steps.append(Step({tensor: spec}, run, "Converting to bf16"))
    config = in_bfloat16(unquantized(source.config)) | {"dtype": "bfloat16"}
    return Job("bf16", steps, config)


def _assemble(
    source: Checkpoint, spec: Spec, views: Mapping[str, View], reader: Reader, write: Write
) -> None:
    """Write the tensor that `views` are all the parts of, an expert at a time."""
    in_order = sorted(views.items(), key=lambda item: item[1].expert or 0)
    for expert, parts in itertools.groupby(in_order, lambda item: item[1].expert):
        values = torch.empty(spec.shape if expert is None else spec.shape[1:], dtype=spec.dtype)
        for name, view in parts:
            if (layer := layer_name(name)) in source.layers:
                for rows, part in source.slices(layer):
                    view.cut(values)[rows] = part
            else:
                view.cut(values).copy_(reader.read(name))
        write(view.tensor, check_values(view.tensor, spec, values))
