"""A quantized layer of a transformers model, while it loads and afterwards."""

import torch
from torch import nn

from nvfp4_linear import NVFP4Error, NVFP4Linear
from nvfp4_linear.floats import matrix_of
from nvfp4_linear.weight import STORED_NAMES, NVFP4Weight
from nvfp4_tl.transformers.contents import Contents

Linear = NVFP4Linear  # the name in older pickles of whole models


class Loading(nn.Module):
    """Stands in for a linear. transformers assigns it tensors in the stored format, unchecked."""

    bias: nn.Parameter | None

    def __init__(self, name: str, original: nn.Module, contents: Contents) -> None:
        super().__init__()
        self.name = name  # in the checkpoint
        if reason := NVFP4Linear.objection(original):
            raise NVFP4Error(
                f"{name} is quantized, but in this model it is not a plain linear: {reason}. "
                f"Quantize the model again with --ignore {name}."
            )
        rows, self.in_features = matrix_of(original).shape
        self.register_parameter("bias", original._parameters["bias"])
        contents.check(name, rows, self.in_features, self.bias is not None)
        for kind in STORED_NAMES:  # transformers casts to the type that it finds here
            dtype, shape = contents.index.specs[f"{name}.{kind}"]
            self.register_buffer(kind, torch.empty(shape, dtype=dtype, device="meta"))

    def finish(self, activations: str) -> NVFP4Linear:
        """Check the values that arrived, and put them in the layout of their device's backend."""
        codes, scales, global_scale = map(self.get_buffer, STORED_NAMES)
        prefix = f"{self.name}."
        weight = NVFP4Weight.from_stored(codes, scales, global_scale, self.in_features, prefix)
        weight.check_padding(prefix)
        layer = NVFP4Linear.from_weight(weight, activations=activations)
        layer.bias = self.bias
        return layer.train(self.training)
