"""A quantized layer of a transformers model, while it loads and afterwards."""

from dataclasses import replace

import torch
from torch import nn

from nvfp4_linear import NVFP4Error, NVFP4Linear
from nvfp4_linear.floats import matrix_of
from nvfp4_tl.transformers.contents import Contents

Linear = NVFP4Linear  # the name in older pickles of whole models


class Loading(nn.Module):
    """Stands in for a linear. transformers assigns it tensors in the stored format, unchecked."""

    bias: nn.Parameter | None

    def __init__(self, name: str, original: nn.Module, contents: Contents) -> None:
        super().__init__()
        if reason := NVFP4Linear.objection(original):
            raise NVFP4Error(
                f"{name} is quantized, but in this model it is not a plain linear: {reason}. "
                f"Quantize the model again with --ignore {name}."
            )
        rows, columns = matrix_of(original).shape
        self.register_parameter("bias", original._parameters["bias"])
        contents.check(name, rows, columns, self.bias is not None)
        self._stored = replace(contents.index.layers[name], shape=(rows, columns))
        for tensor in map(str, self._stored.parts[:3]):
            dtype, shape = contents.index.specs[tensor]  # transformers casts to the type found here
            self.register_buffer(_kind(tensor), torch.empty(shape, dtype=dtype, device="meta"))

    def finish(self, activations: str) -> NVFP4Linear:
        """Check the values that arrived, and put them in the layout of their device's backend."""
        weight = self._stored.nvfp4(lambda tensor, _=None: self.get_buffer(_kind(tensor)))
        layer = NVFP4Linear.from_weight(weight, activations=activations)
        layer.bias = self.bias
        return layer.train(self.training)


def _kind(tensor: str) -> str:
    return tensor.rpartition(".")[2]
