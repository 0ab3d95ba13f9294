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
from torch import Tensor

from nvfp4_linear.checkpoint.base import FP8_SCALE, Contents, Format
from nvfp4_linear.checkpoint.compressed_tensors import CompressedTensors
from nvfp4_linear.checkpoint.formats import FORMATS
from nvfp4_linear.checkpoint.native import Native
from nvfp4_linear.checkpoint.scheme import W4A16, Storage
from nvfp4_linear.errors import NVFP4Error
from weight_tools.model.checkpoint import (
    REMEDY,
    Checkpoint,
    input_scale_name,
    layer_specs,
    scalar_spec,
)
from weight_tools.model.roles import Role, layer_name
from weight_tools.model.settings import in_bfloat16, model_dtype, unquantized
from weight_tools.model.views import View, fused_specs, released_name, split_experts
from weight_tools.rewrite.export import (
    cannot_hold,
    copy_step,
    ignore_list,
    json_files,
    kv_scale_step,
    obstacle,
)
from weight_tools.storage.files import CONFIG
from weight_tools.storage.header import Spec
from weight_tools.storage.job import Job, Outcome, Step, Write, run_job
from weight_tools.storage.output import Output
from weight_tools.storage.reader import Reader, check_values, checked_pieces
from weight_tools.storage.source import Source
from weight_tools.terminal import first_few

_OTHER_FORMAT = "Serve the checkpoint as it is, or choose another --format; bf16 holds everything."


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
    job = _format_job(checkpoint, target) if target else _bf16_job(checkpoint)
    outcome, _ = run_job(job, checkpoint.reader, destination, dry_run)
    return Report(
        **vars(outcome),
        source_format=checkpoint.format.name,
        format=format_name,
        converted_layers=len(checkpoint.layers),
    )


def _format_job(source: Checkpoint, target: type[Format]) -> Job:
    _refuse_losses(source, target)
    contents = Contents(
        schemes=source.layers,
        in_features={layer: source.shape(layer)[1] for layer in source.layers},
        ignore=ignore_list(source.left_alone),
        has_kv_scales=bool(source.kv_scales),
        activations=_activations(source),
    )
    steps = [copy_step(name, source.reader.specs[name]) for name in source.others]
    steps += [kv_scale_step(target, name) for name in source.kv_scales]
    steps += [_layer_step(source, target, layer) for layer in source.layers]
    warnings = []
    if source.format.kv_cache and not source.kv_scales:
        warnings.append("The source asks for an FP8 KV cache but has no scales; this one does not.")
    if contents.activations in ("fp8", "fp4") and target is not Native:
        warnings.append(f"{target.name} has no place for activations={contents.activations}.")
    files = json_files(target, source.config, contents)
    return Job(f"Converting to {target.name}", steps, files, warnings)


def _refuse_losses(source: Checkpoint, target: type[Format]) -> None:
    obstacles = {}
    for layer, scheme in source.layers.items():
        if reason := obstacle(target, scheme, source.shape(layer)[1], source.roles[layer]):
            obstacles[layer] = reason
        elif target is CompressedTensors and scheme == W4A16 and source.input_scale_name(layer):
            obstacles[layer] = "it has an input scale, yet its activations are not quantized"
    for group in source.unequal_global_scales() if target is not Native else []:
        obstacles[group[0]] = (
            f"its global scale is not that of {first_few(group[1:])}, and that format's kernels "
            "use one for all of them"
        )
    if obstacles:
        raise cannot_hold(target, obstacles, _OTHER_FORMAT)
    if source.format.kv_cache not in (None, "FP8"):
        raise NVFP4Error(
            f"{source.reader.folder} has a KV cache in {source.format.kv_cache}; only FP8 with one "
            f"scale each for K and V can be converted. {_OTHER_FORMAT}"
        )


def _activations(source: Checkpoint) -> str | None:
    """Our default setting. Another tool's weight-only checkpoint stays weight-only."""
    if isinstance(source.format, Native):
        return source.format.config.activations
    return "a16" if set(source.layers.values()) == {W4A16} else None


def _layer_step(source: Checkpoint, target: type[Format], layer: str) -> Step:
    scheme = source.layers[layer]
    outputs = layer_specs(target, layer, scheme, source.shape(layer))
    if source.input_scale_name(layer):
        outputs[input_scale_name(target, layer, scheme)] = scalar_spec(target)
    return Step(outputs, partial(_convert_layer, source, target, layer))


def _convert_layer(
    source: Checkpoint, target: type[Format], layer: str, reader: Reader, write: Write
) -> None:
    scheme = source.layers[layer]
    if is_nvfp4 := scheme.storage == Storage.NVFP4:
        for leaf, tensor in target.stored_weight(source.nvfp4(layer)).items():
            write(f"{layer}.{leaf}", tensor)
    else:
        weight = source.fp8(layer)
        for piece in checked_pieces(reader, weight.name):
            write(weight.name, piece)
        write(f"{layer}.{FP8_SCALE}", weight.read_scales(reader))
    if (scale := source.input_scale(layer)) is not None:
        stored = target.stored_scale(scale) if is_nvfp4 else scale
        write(input_scale_name(target, layer, scheme), stored)


def _bf16_job(source: Checkpoint) -> Job:
    """A tensor that the model keeps in another type than its own, as some do a router, stays so."""
    own_dtype = model_dtype(source.config) or torch.float32
    singles = {
        name: Spec(torch.bfloat16, spec.shape) if spec.dtype == own_dtype else spec
        for name, spec in ((name, source.reader.specs[name]) for name in source.others)
    }
    singles |= {f"{n}.weight": Spec(torch.bfloat16, source.shape(n)) for n in source.layers}

    outputs = fused_specs(source.config, singles)
    views = split_experts(source.config, outputs)
    for name, view in views.items():
        expected = view.shape(outputs[view.tensor])
        if name not in singles or singles[name].shape != expected:
            found = singles.get(name, "missing")
            raise NVFP4Error(
                f"{name} is {found}; expected {list(expected)} like the rest. {REMEDY}"
            )
    for layer, role in source.roles.items():
        name, tensor = f"{layer}.weight", f"{released_name(source.config, layer)}.weight"
        if name not in views and (layer in source.layers or tensor != name):
            is_conv1d = role == Role.CONV1D
            views[name] = View(tensor, transposed=is_conv1d)
            outputs[tensor] = Spec(torch.bfloat16, views[name].shape(singles[name]))

    parts: dict[str, dict[str, View]] = defaultdict(dict)
    for name, view in views.items():
        parts[view.tensor][name] = view
    steps = [copy_step(name, spec) for name, spec in singles.items() if name not in views]
    for tensor, its_views in parts.items():
        spec = outputs[tensor]
        steps.append(Step({tensor: spec}, partial(_assemble, source, spec, its_views)))
    config = in_bfloat16(unquantized(source.config)) | {"dtype": "bfloat16"}
    return Job("Converting to bf16", steps, {CONFIG: config})


def _assemble(
    source: Checkpoint, spec: Spec, views: Mapping[str, View], reader: Reader, write: Write
) -> None:
    """Write the tensor that `views` are all the parts of, an expert at a time."""
    in_order = sorted(views.items(), key=lambda item: item[1].expert or 0)
    for expert, parts in itertools.groupby(in_order, lambda item: item[1].expert):
        values = torch.empty(spec.shape if expert is None else spec.shape[1:], dtype=spec.dtype)
        for name, view in parts:
            view.cut(values).copy_(_read(source, name))
        write(view.tensor, check_values(view.tensor, spec, values))


def _read(source: Checkpoint, name: str) -> Tensor:
    layer = layer_name(name)
    return source.dequantize(layer) if layer in source.layers else source.reader.read(name)
