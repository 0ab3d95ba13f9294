"""The quantized experts of a transformers model, while it loads and afterwards.

transformers would merge single experts into 3-D floats, so their tensors are read here instead.
"""

import itertools
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from nvfp4_linear import NVFP4Error
from nvfp4_linear.model.fused_experts import Experts, FusedExperts
from nvfp4_tl.transformers.contents import Contents


class LoadingExperts(nn.Module):
    """Stands in for the experts. Its one buffer claims their memory in a device map."""

    room: Tensor

    def __init__(
        self, name: str, leaves: Collection[str], original: Any, contents: Contents
    ) -> None:
        super().__init__()
        self.name = name  # in the checkpoint
        if (fused := FusedExperts.of(original)) is None:
            raise NVFP4Error(
                f"{name} is quantized, but {type(original).__name__} computes something that "
                "NVFP4Experts cannot. Load a copy made by `weight_tools convert --format bf16`."
            )
        self._fused = fused.numbered() if "w2" in leaves else fused
        blank = self._fused.blank()
        count = blank.num_experts
        self._keys, has_bias = list(blank.state_dict()), blank.up_bias is not None
        for projection in blank._projections:
            for expert, leaf in itertools.product(range(count), projection.parts):
                shape = projection.part_rows, projection.columns
                contents.check(f"{name}.{expert}.{leaf}", *shape, has_bias)
        if f"{name}.{count}.{leaf}" in contents.index.layers:
            raise NVFP4Error(f"{name} holds more than the {count} experts that config.json gives.")
        size = sum(buffer.nbytes for buffer in blank.buffers())
        self.register_buffer("room", torch.empty(size, dtype=torch.uint8, device="meta"), False)
        for leaf, stack in original.named_parameters(recurse=False):  # a model may initialise them
            setattr(self, leaf, stack.detach())

    def finish(self, contents: Contents, activations: str) -> Experts:
        """Read the experts, check their values and put them in their device's layout."""
        device, prefix = self.room.device, f"{self.name}."
        del self.room
        experts = self._fused.blank(activations=activations)
        with contents.reading() as read:
            stored = {prefix + key: read(prefix + key) for key in self._keys}
        stored |= {
            key: bias.to(self._fused.module.down_proj.dtype)
            for key, bias in stored.items()
            if key.endswith(".bias")
        }
        experts._load_stored(stored, prefix, device, in_place=False)
        return experts.train(self.training)
