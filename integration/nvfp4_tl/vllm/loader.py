"""Checked loading of one linear's tensors.

vLLM's loaders convert a wrong dtype, crop a shape that is too large and overlook a missing tensor,
all silently. So each tensor is checked whole, and vLLM is left to do only the sharding.
"""

import inspect
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from types import MethodType
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from nvfp4_linear.checkpoint.layer import REMEDY
from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.weight import NVFP4Weight, describe
from nvfp4_tl.completeness import lacking
from nvfp4_tl.vllm.checks import FLOATS, expect, expect_finite
from nvfp4_tl.vllm.shard import PartId, Shard
from nvfp4_tl.vllm_internals import LinearBase, ModelWeightParameter


class Loader(ABC):
    """Turns a checkpoint's tensors into one rank's NVFP4Weight."""

    required: tuple[str, ...]  # the tensors that each part needs, besides any bias
    uses_meta_device = False

    def attach(self, layer: LinearBase, shard: Shard, vllm_loader: Callable[..., None]) -> None:
        """Become the loader of `layer`, which is being built."""
        self.shard = shard
        self.received: set[tuple[int, str]] = set()  # part index, kind of tensor
        self._vllm_matrix_loader, self._vllm_bias_loader = vllm_loader, layer.weight_loader
        # The layer makes its bias after this call, and gives it the loader that it finds here.
        layer.weight_loader = MethodType(_weight_loader, layer)
        self.create_parameters(layer)

    @abstractmethod
    def create_parameters(self, layer: LinearBase) -> None:
        """Register the parameters that the checkpoint is loaded into."""

    @abstractmethod
    def load(self, param: Parameter, kind: str, tensor: Tensor, part_id: PartId) -> None:
        """Check one whole tensor of the checkpoint, and put this rank's share in `param`."""

    @abstractmethod
    def assemble(self, layer: LinearBase) -> NVFP4Weight:
        """This rank's matrix, from parameters that have all been loaded."""

    def receive(self, layer: LinearBase, param: Parameter, tensor: Tensor, part_id: PartId) -> None:
        """Load one tensor of the checkpoint, and note that it came."""
        kind = next((name for name, held in layer.named_parameters() if held is param), None)
        if kind is None:  # vLLM hands a fused layer whatever bears its name
            raise NVFP4Error(
                f"{self.shard.stored_name(part_id)} has an unknown tensor, {describe(tensor)}; "
                f"expected only {', '.join(self.required)} and bias. {REMEDY}"
            )
        if kind == "bias":
            self._load_bias(param, tensor, part_id)
        else:
            self.load(param, kind, tensor, part_id)
        self.received.update((part.index, kind) for part in self.shard.parts_for(part_id))

    def finish(self, layer: LinearBase, is_bypassed: bool) -> NVFP4Weight:
        """Give the layer's matrix, or refuse it if tensors are missing. A reload starts afresh."""
        received, self.received = self.received, set()
        kinds = self.required if layer.bias is None else (*self.required, "bias")
        missing = {
            f"{part.name}.{kind}"
            for part in self.shard.parts
            for kind in kinds
            if part.stored_rows and (part.index, kind) not in received
        }
        if missing and (received or not is_bypassed):  # real weights may follow dummy ones
            raise lacking(sorted(missing))
        return self.assemble(layer)

    def tensor_name(self, part_id: PartId, kind: str) -> str:
        return f"{self.shard.stored_name(part_id)}.{kind}"

    def matrix_parameter(self, layer: LinearBase, data: Tensor) -> ModelWeightParameter:
        """A parameter that `load_share` can fill."""
        matrix = _Matrix(data=data, output_dim=0, input_dim=1, weight_loader=layer.weight_loader)
        matrix.nvfp4_loader = weakref.ref(self)
        return matrix

    def shard_as_mamba(self, mamba_loader: Callable[..., None]) -> None:
        """Each rank gets a copy of the one group, so the layer counts more rows than are stored."""
        sections = inspect.getclosurevars(mamba_loader).nonlocals["shard_spec"]
        rows = sum(rows - copied for rows, copied, _ in sections)
        self.shard = replace(self.shard, parts=[replace(self.shard.parts[0], stored_rows=rows)])
        self._vllm_matrix_loader = mamba_loader

    def load_share(self, param: Parameter, tensor: Tensor, part_id: PartId) -> None:
        """Copy this rank's rows and columns of `tensor` to their place in `param`."""
        _call(self._vllm_matrix_loader, param, tensor, part_id)

    def _load_bias(self, param: Parameter, tensor: Tensor, part_id: PartId) -> None:
        expect(tensor, self.tensor_name(part_id, "bias"), FLOATS, [self.shard.stored_rows(part_id)])
        expect_finite(tensor, self.tensor_name(part_id, "bias"))
        _call(self._vllm_bias_loader, param, tensor, part_id)


class _Matrix(ModelWeightParameter):
    """Mamba-2 gives its `in_proj` another loader. That one goes behind ours, not in its place."""

    def __setattr__(self, name: str, value: Any) -> None:
        is_mambas = getattr(value, "__qualname__", "").startswith("mamba_v2_sharded_weight_loader.")
        if name == "weight_loader" and is_mambas:
            self.nvfp4_loader().shard_as_mamba(value)
        else:
            super().__setattr__(name, value)


def _weight_loader(
    layer: LinearBase, param: Parameter, loaded_weight: Tensor, loaded_shard_id: PartId = None
) -> None:
    """Bound to the layer and named like vLLM's own loaders, which its reloading relies on."""
    layer.quant_method.loader.receive(layer, param, loaded_weight, loaded_shard_id)


def _call(loader: Callable[..., None], param: Parameter, tensor: Tensor, part_id: PartId) -> None:
    """Only the loaders of fused layers take a part."""
    if part_id is None:
        loader(param, tensor)
    else:
        loader(param, tensor, part_id)
