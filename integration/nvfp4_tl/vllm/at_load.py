"""Quantize a linear as its 16- or 32-bit checkpoint loads."""

import torch
from torch import Tensor
from torch.nn import Parameter

from nvfp4_linear.quantize import absmax, global_scale_for, quantize
from nvfp4_linear.weight import NVFP4Weight
from nvfp4_tl.vllm.checks import FLOATS, expect
from nvfp4_tl.vllm.loader import Loader
from nvfp4_tl.vllm.shard import PartId
from nvfp4_tl.vllm_internals import LinearBase, initialize_online_processing


class QuantizingLoader(Loader):
    """The weight waits on the meta device until its parts are all in, so one layer is in floats.

    vLLM loads each tensor twice: into the meta weight to count it, then into the real one.
    """

    required = ("weight",)
    uses_meta_device = True

    def create_parameters(self, layer: LinearBase) -> None:
        # Each part's largest weight before sharding, so that the ranks agree without talking.
        self.largest: list[Tensor] = []
        shape = self.shard.rows, self.shard.columns
        weight = torch.empty(shape, dtype=layer.params_dtype, device="meta")
        layer.weight = self.matrix_parameter(layer, weight)
        initialize_online_processing(layer)

    def load(self, param: Parameter, kind: str, tensor: Tensor, part_id: PartId) -> None:
        name = self.tensor_name(part_id, kind)
        expect(tensor, name, FLOATS, [self.shard.stored_rows(part_id), self.shard.stored_columns])
        if not param.is_meta:
            tensor = tensor.to(param.device)
            self.largest.append(absmax(tensor, name))
            # Quantize the checkpoint's own values, not their rounding to --dtype.
            param.data = param.data.to(torch.promote_types(param.dtype, tensor.dtype))
        self.load_share(param, tensor, part_id)

    def assemble(self, layer: LinearBase) -> NVFP4Weight:
        largest, self.largest = self.largest, []  # empty under --load-format dummy
        global_scale = global_scale_for(torch.stack(largest).max()) if largest else None
        return quantize(layer.weight.data, global_scale=global_scale)
