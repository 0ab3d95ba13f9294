"""A quantized layer of a transformers model, while it loads and afterwards."""

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from nvfp4_linear import NVFP4Error, NVFP4Linear
from nvfp4_linear.weight import STORED_NAMES, NVFP4Weight
from nvfp4_tl.transformers.contents import Contents


class _LinearInNameOnly(nn.Linear):
    def __init__(self) -> None:
        nn.Module.__init__(self)

    def reset_parameters(self) -> None:
        raise NVFP4Error("A quantized layer is frozen, and cannot be initialised again.")


class Linear(NVFP4Linear, _LinearInNameOnly):  # type: ignore[misc]
    """PEFT puts its adapters only on instances of `nn.Linear`."""


class Loading(nn.Module):
    """Stands in for a linear. transformers assigns it tensors in the stored format, unchecked."""

    bias: nn.Parameter | None

    def __init__(self, name: str, original: nn.Module, contents: Contents) -> None:
        super().__init__()
        self.name = name  # in the checkpoint
        forward = type(original).forward
        if forward is nn.Linear.forward:
            rows, self.in_features = original.get_parameter("weight").shape
        elif forward is Conv1D.forward:
            self.in_features, rows = original.get_parameter("weight").shape
        else:
            raise NVFP4Error(
                f"{name} is quantized, but in this model it is a {type(original).__name__}, not a "
                f"plain linear. Quantize the model again with --ignore {name}."
            )
        self.register_parameter("bias", original._parameters["bias"])
        contents.check(name, rows, self.in_features, self.bias is not None)
        for kind in STORED_NAMES:  # transformers casts to the type that it finds here
            dtype, shape = contents.index.specs[f"{name}.{kind}"]
            self.register_buffer(kind, torch.empty(shape, dtype=dtype, device="meta"))

    def finish(self, activations: str) -> Linear:
        """Check the values that arrived, and put them in the layout of their device's backend."""
        codes, scales, global_scale = map(self.get_buffer, STORED_NAMES)
        prefix = f"{self.name}."
        weight = NVFP4Weight.from_stored(codes, scales, global_scale, self.in_features, prefix)
        weight.check_padding(prefix)
        layer = Linear.from_weight(weight, activations=activations)
        layer.bias = self.bias
        return layer.train(self.training)
