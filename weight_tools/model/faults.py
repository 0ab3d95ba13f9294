"""Find everything that is wrong with a quantized checkpoint, not only the first thing."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from nvfp4_linear.checkpoint.base import our_kv_name
from nvfp4_linear.checkpoint.compressed_tensors import CompressedTensors
from nvfp4_linear.checkpoint.scheme import Storage
from nvfp4_linear.errors import NVFP4Error
from weight_tools.model.architecture import Stored, compare
from weight_tools.model.checkpoint import REMEDY, Checkpoint
from weight_tools.model.roles import Role, layer_name
from weight_tools.storage.reader import checked_pieces
from weight_tools.storage.source import Source
from weight_tools.terminal import first_few, progress


@dataclass(frozen=True)
class Fault:
    layer: str  # or the tensor, or the folder if it cannot be read at all
    message: str


@dataclass
class Verdict:
    path: str
    format: str | None = None
    tensors: int = 0
    faults: list[Fault] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @contextmanager
    def checking(self, layer: str) -> Iterator[None]:
        try:
            yield
        except NVFP4Error as error:
            self.faults.append(Fault(layer, str(error)))


def verify_checkpoint(path: str) -> Verdict:
    verdict = Verdict(path)
    with verdict.checking(path):
        checkpoint = Checkpoint.open(Source.find(path))
        verdict.format, verdict.tensors = checkpoint.format.name, len(checkpoint.reader.specs)
        shapes = _check_tensors(checkpoint, verdict)
        _check_kv_scales(checkpoint, verdict)
        _check_architecture(checkpoint, shapes, verdict)
        if not verdict.faults:
            checkpoint.check()
            verdict.warnings += [
                f"{first_few(group)} have unequal global scales, which only nvfp4_tl runs exactly."
                for group in checkpoint.unequal_global_scales()
            ]
    return verdict


def _check_tensors(checkpoint: Checkpoint, verdict: Verdict) -> Stored:
    """Gives the shape of each tensor as the model has it, or None for a layer at fault."""
    reader = checkpoint.reader
    shapes: dict[str, tuple[int, ...] | None] = {}
    with progress("Verifying", len(checkpoint.layers) + len(checkpoint.others)) as advance:
        for name in checkpoint.others:
            shapes[name] = reader.specs[name].shape
            with verdict.checking(layer_name(name)):
                checkpoint.check_other(name)
                _check_plain(checkpoint, name)
            advance(1)
        for layer in checkpoint.layers:
            shapes[f"{layer}.weight"] = None
            with verdict.checking(layer):
                _check_layer(checkpoint, layer)
                step = -1 if checkpoint.roles[layer] == Role.CONV1D else 1
                shapes[f"{layer}.weight"] = checkpoint.shape(layer)[::step]
            advance(1)
    return shapes


def _check_plain(checkpoint: Checkpoint, name: str) -> None:
    spec = checkpoint.reader.specs[name]
    if name.endswith(".weight") and not spec.is_wide_float:
        raise NVFP4Error(f"{name} is {spec}; expected bfloat16, float16 or float32. {REMEDY}")
    for _ in checked_pieces(checkpoint.reader, name):
        pass


def _check_layer(checkpoint: Checkpoint, layer: str) -> None:
    checkpoint.check_layer(layer)
    if checkpoint.layers[layer].storage == Storage.NVFP4:
        checkpoint.nvfp4(layer)
    else:
        checkpoint.dequantize(layer)
    checkpoint.input_scale(layer)


def _check_kv_scales(checkpoint: Checkpoint, verdict: Verdict) -> None:
    """Every attention has both scales, or none has any."""
    form, stored = checkpoint.format, set(map(our_kv_name, checkpoint.kv_scales))
    for name in checkpoint.kv_scales:
        scales = checkpoint.reader.read(name)
        is_one = scales.numel() == 1 or form.kv_cache not in (None, "FP8")
        if not (is_one and scales.is_floating_point() and (scales.float().log().isfinite()).all()):
            found = scales.tolist() if scales.numel() == 1 else checkpoint.reader.specs[name]
            message = f"{name} is {found}; expected a finite, positive float. {REMEDY}"
            verdict.faults.append(Fault(name, message))
    # ModelOpt may ask for an FP8 cache and leave its scales at 1.
    if not stored and not (form.kv_cache and isinstance(form, CompressedTensors)):
        return
    stacks = {str(name).partition(".layers.")[0] for name in stored}
    for layer, role in checkpoint.roles.items():
        leaf = layer.rpartition(".")[2]
        name = f"{layer}.{leaf[:1]}_scale"
        in_stack = not stored or layer.partition(".layers.")[0] in stacks
        if role == Role.LINEAR and in_stack and leaf in ("k_proj", "v_proj") and name not in stored:
            message = f"{form.stored_kv_name(name)} is missing; expected a float. {REMEDY}"
            verdict.faults.append(Fault(layer, message))


def _check_architecture(checkpoint: Checkpoint, shapes: Stored, verdict: Verdict) -> None:
    comparison = compare(checkpoint.config, shapes)
    for name, fact in comparison.faults.items():
        verdict.faults.append(Fault(layer_name(name), f"{name} {fact}. {REMEDY}"))
    if comparison.warning:
        verdict.warnings.append(comparison.warning)
