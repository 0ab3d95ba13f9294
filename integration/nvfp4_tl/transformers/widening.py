"""Quantized layers that a transformers model can hold only as floats."""

from typing import Any, Self

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightConverter

from nvfp4_linear import NVFP4Linear
from nvfp4_linear.checkpoint.headers import Spec
from nvfp4_linear.model.weight_reads import takes_weight_type
from nvfp4_tl.transformers.contents import Contents

RESHAPED = "transformers merges or splits the weight as it loads"


def needs_floats(model: PreTrainedModel, name: str) -> str | None:
    """Why an NVFP4Linear cannot take the place of this module, if it is an nn.Linear."""
    if not isinstance(module := model.get_submodule(name), nn.Linear):
        return None
    if any(f"{name}.weight" in pair for pair in model.all_tied_weights_keys.items()):
        return "the weight is tied to another layer"
    if takes_weight_type(model, name):
        return "the model computes in the weight's type"
    return NVFP4Linear.objection(module)


def untie(model: PreTrainedModel, name: str) -> list[str]:
    """The modules that share the parameters of this one, which transformers then leaves alone."""
    tied = model.all_tied_weights_keys
    copies = [copy for copy, source in tied.items() if source.rpartition(".")[0] == name]
    for copy in copies:
        del tied[copy]
    for module in model.modules() if copies else ():  # `tie_weights` starts again from these
        if isinstance(module, PreTrainedModel):
            module._tied_weights_keys = dict(tied) if module is model else {}
    return sorted({copy.rpartition(".")[0] for copy in copies})


def hold_codes(name: str, module: nn.Module, contents: Contents) -> Spec:
    """Let a module hold its codes until they are dequantized. Gives what it held before."""
    matrix = module.get_parameter("weight")
    rows, columns = matrix.shape
    contents.check(name, rows, columns, has_bias=False)
    dtype, shape = contents.index.specs[f"{name}.weight"]
    codes = torch.empty(shape, dtype=dtype, device="meta")
    module.weight = nn.Parameter(codes, requires_grad=False)
    return Spec.of(matrix)


class Dequantizing(WeightConverter):
    """A conversion that is given the floats of quantized layers, in place of their codes."""

    @classmethod
    def of(cls, converter: WeightConverter) -> Self:
        patterns = converter._original_source_patterns, converter._original_target_patterns
        twin = cls(*patterns, converter.operations, converter.force_cpu)
        twin.scope_prefix = converter.scope_prefix
        twin.base_model_prefix = converter.base_model_prefix
        return twin

    def convert(self, layer_name: str, **options: Any) -> Any:
        if quantizer := options.get("hf_quantizer"):  # there is none as the model is saved
            contents, tensors = quantizer.contents, self.materialize_tensors()
            dtype = options["model"].get_parameter(layer_name).dtype
            with contents.reading() as read:
                for layer, (target, pattern) in contents.reshaped.items():
                    if target == layer_name:
                        values = contents.index.layers[layer].dequantize(read)
                        tensors[pattern] = [values.to(tensors[pattern][0].device, dtype)]
            self.collected_tensors.update(tensors)
        return super().convert(layer_name, **options)
