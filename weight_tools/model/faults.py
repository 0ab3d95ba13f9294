"""Find everything that is wrong with a quantized checkpoint, not only the first thing."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from nvfp4_linear.checkpoint.compressed_tensors import CompressedTensors
from nvfp4_linear.checkpoint.layer import checked_scales
from nvfp4_linear.checkpoint.names import has_kv_cache, layer_name, unit_of
from nvfp4_linear.checkpoint.policy import Role
from nvfp4_linear.checkpoint.scheme import Storage
from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.messages import first_few
from weight_tools.model.architecture import Stored, compare
from weight_tools.model.checkpoint import Checkpoint
from weight_tools.storage.reader import checked_pieces
from weight_tools.storage.source import Source
from weight_tools.terminal import progress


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
        _check_tensors(checkpoint, verdict)
        _check_architecture(checkpoint, verdict)
        if not verdict.faults:
            checkpoint.check()
            verdict.warnings += _warnings(checkpoint)
    return verdict


def check_headers(checkpoint: Checkpoint) -> list[str]:
    """Raise the first fault that the headers show, or give one that may be meant or borne."""
    checkpoint.check()
    comparison = compare(checkpoint.config, _shapes(checkpoint))
    if comparison.fatal and not comparison.is_fragment:
        raise NVFP4Error(comparison.message(comparison.fatal[0]))
    return [f"{name} {fact}." for name, fact in comparison.faults.items()][:1]


def stray_tensors(checkpoint: Checkpoint) -> list[str]:
    """With the scales of any that are quantized."""
    strays = compare(checkpoint.config, _shapes(checkpoint)).strays
    layers = (checkpoint.layers.get(layer_name(name)) for name in strays)
    return [*strays, *(part for layer in filter(None, layers) for part in layer.parts if part)]


def _shapes(checkpoint: Checkpoint) -> Stored:
    """The shape of each tensor as the model has it, or None for a layer at fault."""
    index = checkpoint.index
    shapes: dict[str, tuple[int, ...] | None] = {n: x.shape for n, x in index.as_floats.items()}
    for name, layer in index.layers.items():
        if index.roles.get(name) == Role.CONV1D:
            shapes[f"{name}.weight"] = layer.shape[::-1]
    at_fault = (layer for layer in index.faults if layer not in index.specs)
    return shapes | {f"{layer}.weight": None for layer in at_fault if "_scale" not in layer}


def _check_tensors(checkpoint: Checkpoint, verdict: Verdict) -> None:
    index, reader = checkpoint.index, checkpoint.reader
    verdict.faults += [Fault(key, str(fault)) for key, fault in index.faults.items()]
    with progress("Verifying", len(index.layers) + len(index.plain), "layer") as advance:
        for name in index.plain:
            with verdict.checking(layer_name(name)):
                for _ in checked_pieces(reader, name):
                    pass
            advance(1, layer_name(name))
        for name, layer in index.layers.items():
            with verdict.checking(name):
                if layer.scheme.storage == Storage.NVFP4:
                    checkpoint.nvfp4(name)
                else:
                    for _ in checkpoint.slices(name):
                        pass
                checkpoint.input_scale(name)
            advance(1, name)
    for name in dict.fromkeys(index.attention_scales.values()):
        if name not in index.faults:
            with verdict.checking(name):
                checked_scales(reader.read(name), name)


def _warnings(checkpoint: Checkpoint) -> Iterator[str]:
    """Of what is sound, yet may not run as its user expects."""
    index = checkpoint.index
    for group in checkpoint.unequal_global_scales():
        yield f"{first_few(group)} have unequal global scales, which only nvfp4_tl runs exactly."
    storages = defaultdict(set)
    for name in index.roles:
        layer = index.layers.get(name)
        storages[unit_of(name)].add(layer.scheme.storage if layer else Storage.UNQUANTIZED)
    if mixed := [name for name in index.roles if len(storages[unit_of(name)]) > 1]:
        yield f"{first_few(mixed)} differ in precision, so vLLM cannot run them together."
    # ModelOpt may ask for an FP8 cache and leave all its scales at 1.
    if index.description.kv_cache and (
        index.attention_scales or checkpoint.format is CompressedTensors
    ):
        keys = (
            n for n, role in index.roles.items() if n.endswith(".k_proj") and role == Role.LINEAR
        )
        cached = (name for name in keys if has_kv_cache(name.removesuffix(".k_proj")))
        if bare := [name for name in cached if f"{name}.k_scale" not in index.attention_scales]:
            yield f"{first_few(bare)} have no KV-cache scales, so an FP8 cache will use 1."


def _check_architecture(checkpoint: Checkpoint, verdict: Verdict) -> None:
    comparison = compare(checkpoint.config, _shapes(checkpoint))
    known = {fault.layer for fault in verdict.faults}
    for name in comparison.faults:
        if layer_name(name) not in known:
            verdict.faults.append(Fault(layer_name(name), comparison.message(name)))
    if comparison.warning:
        verdict.warnings.append(comparison.warning)
