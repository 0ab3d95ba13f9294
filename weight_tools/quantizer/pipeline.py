"""Quantize a model folder into a new one, holding one tensor at a time."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from nvfp4_linear.checkpoint.names import ignore_rules
from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.quantize import absmax, global_scale_for, quantize, squared_error
from weight_tools.folder.json_file import CONFIG, write_json
from weight_tools.folder.output import check_output, staged
from weight_tools.folder.reader import Reader, read_config
from weight_tools.folder.side_files import copy_files, find_side_files
from weight_tools.folder.source import Source
from weight_tools.folder.writer import Writer
from weight_tools.quantizer.checks import check_config, check_specs, check_values
from weight_tools.quantizer.plan import Plan, make_plan
from weight_tools.terminal import progress


@dataclass(frozen=True)
class Report:
    output: str
    method: str
    device: str
    quantized_layers: int
    left_alone: dict[str, list[str]]  # layers, by reason
    files_not_copied: list[str]
    warnings: list[str]
    bytes_before: int  # of the weight files
    bytes_after: int
    weight_error: float  # |quantized - original| / |original|, over all quantized weights


def quantize_checkpoint(
    model: str, output: Path | None = None, method: str = "search", ignore: Iterable[str] = ()
) -> Report:
    """Quantize `model`, a folder or a hub name. Cheap checks come before slow steps."""
    rules = ignore_rules(ignore)
    source = Source.find(model)
    output = output or Path(f"{source.name}-nvfp4")
    check_output(output, source.folder)
    config = read_config(source.folder)
    check_config(source.folder, config)

    source.fetch_weights()
    reader = Reader(source.folder)
    check_specs(reader.specs)
    plan = make_plan(config, reader.specs, rules)
    side_files = find_side_files(source.folder, reader.shards)
    size = sum(spec.nbytes for spec in plan.outputs.values())
    size += _total_size(source.folder / name for name in side_files.wanted)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    with staged(output, size) as stage:
        copy_files(side_files.wanted, source.folder, stage)
        writer = Writer(stage, plan.outputs)
        with progress(f"Quantizing on {device}", _work(reader, plan)) as advance:
            _copy_tensors(plan.copied, reader, writer)
            weight_error = _quantize_layers(plan.groups, reader, writer, method, device, advance)
        writer.finish()
        bytes_after = _total_size(writer.shards)
        write_json(stage / CONFIG, plan.config)
    return Report(
        output=str(output) if output.is_absolute() else f"./{output}",
        method=method,
        device=device,
        quantized_layers=sum(map(len, plan.groups)),
        left_alone=plan.left_alone,
        files_not_copied=side_files.unwanted,
        warnings=plan.warnings,
        bytes_before=_total_size(reader.shards),
        bytes_after=bytes_after,
        weight_error=weight_error,
    )


def _copy_tensors(names: list[str], reader: Reader, writer: Writer) -> None:
    for name in names:
        for piece in reader.read_pieces(name):
            check_values(name, reader.specs[name], piece)
            writer.write(name, piece)


def _quantize_layers(
    groups: list[list[str]],
    reader: Reader,
    writer: Writer,
    method: str,
    device: str,
    advance: Callable[[int], None],
) -> float:
    """Write every quantized layer, and return the weight error."""
    error = total = 0.0
    for group in groups:
        scale = _shared_scale(group, reader)
        for layer in group:
            matrix = reader.read(f"{layer}.weight")
            stored, (layer_error, layer_total) = _quantize_on(device, matrix, method, scale)
            for name, tensor in stored.items():
                writer.write(f"{layer}.{name}", tensor)
            error, total = error + layer_error, total + layer_total
            advance(matrix.nbytes)
    return math.sqrt(error / total) if total else 0.0


def _shared_scale(group: list[str], reader: Reader) -> Tensor:
    """Reading each layer twice is cheap, and spares holding the whole group."""
    names = (f"{layer}.weight" for layer in group)
    return global_scale_for(torch.stack([absmax(reader.read(name), name) for name in names]).max())


def _quantize_on(
    device: str, matrix: Tensor, method: str, scale: Tensor
) -> tuple[dict[str, Tensor], tuple[float, float]]:
    """The stored tensors, and the sums of `squared_error`."""
    try:
        matrix = matrix.to(device)
        quantized = quantize(matrix, method, scale)
        return quantized.to_stored(), squared_error(matrix, quantized)
    except (torch.OutOfMemoryError, torch.AcceleratorError) as error:
        cause = str(error).partition("\n")[0].partition(". ")[0]
        raise NVFP4Error(
            f"The GPU failed: {cause}. Free its memory, or set CUDA_VISIBLE_DEVICES='' to "
            "quantize on the CPU."
        ) from None


def _work(reader: Reader, plan: Plan) -> int:
    """The bytes to quantize. Copying the rest takes next to no time."""
    return sum(reader.specs[f"{layer}.weight"].nbytes for group in plan.groups for layer in group)


def _total_size(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in paths)
