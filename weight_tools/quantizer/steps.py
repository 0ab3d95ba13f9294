"""The steps that turn an original's tensors into a quantized checkpoint's."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from nvfp4_linear.checkpoint.base import Format
from nvfp4_linear.checkpoint.scheme import W4A16
from nvfp4_linear.quantize import absmax, global_scale_for, quantize, squared_error
from nvfp4_linear.weight import NVFP4Weight
from weight_tools.device import explaining_gpu_failures
from weight_tools.folder.header import Spec
from weight_tools.folder.job import Step, Write
from weight_tools.folder.reader import Reader
from weight_tools.model.export import kv_scale_step, layer_specs
from weight_tools.model.original import Original
from weight_tools.model.values import check_values, copy_step
from weight_tools.quantizer.plan import Plan

if TYPE_CHECKING:
    from weight_tools.quantizer.sequence import BlockSequence


@dataclass(frozen=True)
class Quantizer:
    model: Original
    target: type[Format]
    method: str
    device: str
    gptq: "BlockSequence | None" = None

    def steps(self, plan: Plan, dropped: set[str]) -> Iterator[Step]:
        """Copies come first: they are quick, and may find damage."""
        model = self.model
        split_biases = [name for layer in plan.layers if (name := f"{layer}.bias") in model.views]
        views = [*split_biases, *(f"{layer}.weight" for layer in plan.layers)]
        not_copied = {model.views[name].tensor for name in views} | {*model.kv_scales, *dropped}
        for name, spec in model.specs.items():
            if name in model.fp8 and name not in not_copied:
                yield Step({name: spec}, partial(self._widen, name))
            elif name not in not_copied:
                yield copy_step(name, spec)
        yield from (kv_scale_step(self.target, name) for name in model.kv_scales)
        for name in split_biases:
            spec = Spec(model.specs[model.views[name].tensor].dtype, model.shape(name))
            yield Step({name: spec}, partial(self._copy_view, name, spec))
        for group in plan.groups:
            outputs: dict[str, Spec] = {}
            for layer in group:
                outputs |= layer_specs(self.target, layer, W4A16, model.shape(f"{layer}.weight"))
            yield Step(outputs, partial(self._quantize, group))

    def size(self, plan: Plan, dropped: set[str]) -> int:
        """The bytes of all that the steps write."""
        steps = self.steps(plan, dropped)
        return sum(spec.nbytes for step in steps for spec in step.outputs.values())

    def savings(self, plan: Plan) -> dict[str, int]:
        """The bytes that quantizing each layer saves."""
        savings = {}
        for layer in plan.layers:
            shape = self.model.shape(name := f"{layer}.weight")
            before = Spec(self.model.specs[self.model.views[name].tensor].dtype, shape)
            after = layer_specs(self.target, layer, W4A16, shape).values()
            savings[layer] = before.nbytes - sum(spec.nbytes for spec in after)
        return savings

    def _widen(self, name: str, reader: Reader, write: Write) -> None:
        """An FP8 matrix that is left alone goes back to the model's own type."""
        spec = self.model.specs[name]
        for expert in range(spec.shape[0]) if len(spec.shape) == 3 else [None]:
            values = self.model.fp8[name].read(reader, expert).to(spec.dtype)
            write(name, check_values(name, spec, values))

    def _copy_view(self, name: str, spec: Spec, reader: Reader, write: Write) -> None:
        write(name, check_values(name, spec, self.model.read(reader, name)))

    def _quantize(self, group: list[str], reader: Reader, write: Write) -> tuple[float, float]:
        """Returns the sums of `squared_error`."""
        error = total = 0.0
        with explaining_gpu_failures("quantize"):
            names = {layer: f"{layer}.weight" for layer in group}
            matrices = {n: self.model.read(reader, n).to(self.device) for n in names.values()}
            largest = torch.stack([absmax(m, self._described(n)) for n, m in matrices.items()])
            scale = global_scale_for(largest.max())
            for layer, name in names.items():
                matrix = matrices.pop(name).contiguous()
                weight = self._round(layer, matrix, scale)
                for leaf, tensor in self.target.stored_weight(weight).items():
                    write(f"{layer}.{leaf}", tensor)
                layer_error, layer_total = squared_error(matrix, weight)
                error, total = error + layer_error, total + layer_total
        return error, total

    def _round(self, layer: str, matrix: Tensor, global_scale: Tensor) -> NVFP4Weight:
        if self.gptq is None:
            return quantize(matrix, self.method, global_scale)
        if layer in self.gptq:
            return self.gptq.weight(layer).to(self.device)
        return quantize(matrix, "search", global_scale)

    def _described(self, name: str) -> str:
        """A layer's weight, in the source's own terms."""
        view = self.model.views[name]
        return name if view.expert is None else f"{name} (from {view.tensor})"
