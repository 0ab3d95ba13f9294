"""From one quantized format to another. Codes and block scales keep their bits."""

from functools import partial

from nvfp4_linear.checkpoint.base import FP8_SCALE, Contents, Format
from nvfp4_linear.checkpoint.compressed_tensors import CompressedTensors
from nvfp4_linear.checkpoint.native import Native
from nvfp4_linear.checkpoint.scheme import W4A16, Storage
from nvfp4_linear.errors import NVFP4Error
from weight_tools.folder.job import Job, Step, Write
from weight_tools.folder.reader import Reader
from weight_tools.model.checkpoint import Checkpoint
from weight_tools.model.export import (
    cannot_hold,
    ignore_list,
    input_scale_name,
    json_files,
    kv_scale_step,
    layer_specs,
    obstacle,
    scalar_spec,
)
from weight_tools.model.values import checked_pieces, copy_step
from weight_tools.terminal import first_few

_REMEDY = "Serve the checkpoint as it is, or choose another --format; bf16 holds everything."


def format_job(source: Checkpoint, target: type[Format]) -> Job:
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
        raise cannot_hold(target, obstacles, _REMEDY)
    if source.format.kv_cache not in (None, "FP8"):
        raise NVFP4Error(
            f"{source.reader.folder} has a KV cache in {source.format.kv_cache}; only FP8 with one "
            f"scale each for K and V can be converted. {_REMEDY}"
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
