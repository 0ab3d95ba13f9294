"""From a quantized format to an ordinary bfloat16 model, laid out as transformers loads it."""

import itertools
from collections import defaultdict
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from nvfp4_linear.errors import NVFP4Error
from weight_tools.folder.header import Spec
from weight_tools.folder.job import Job, Step, Write
from weight_tools.folder.json_file import CONFIG
from weight_tools.folder.reader import Reader
from weight_tools.model.checkpoint import REMEDY, Checkpoint
from weight_tools.model.roles import Role, layer_name
from weight_tools.model.settings import in_bfloat16, model_dtype, unquantized
from weight_tools.model.values import check_values, copy_step
from weight_tools.model.views import View, fused_specs, released_name, split_experts


def bf16_job(source: Checkpoint) -> Job:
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
