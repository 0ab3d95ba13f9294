"""The quantized experts of a transformers model, while it loads and afterwards.

transformers would merge single experts into 3-D floats, so their tensors are read here instead.
"""

import itertools
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from nvfp4_linear import NVFP4Error
from nvfp4_linear.model.fused_experts import NORM, Experts, FusedExperts
from nvfp4_tl.completeness import lacking
from nvfp4_tl.transformers.contents import Contents


def renumbered(key: str, mixture: str, first: int) -> str:
    """The mixture's name for a tensor of a module whose experts start at its number `first`."""
    number, _, rest = key.partition(".")
    return f"{mixture}.{int(number) + first}.{rest}"


class LoadingExperts(nn.Module):
    """Stands in for the experts. Its one buffer claims their memory in a device map."""

    room: Tensor

    def __init__(
        self, name: str, numbers: range, leaves: Collection[str], original: Any, contents: Contents
    ) -> None:
        super().__init__()
        self.name, self._first = name, numbers.start  # in the checkpoint
        if (fused := FusedExperts.of(original, with_norm=True)) is None:
            raise NVFP4Error(
                f"{name} is quantized, but {type(original).__name__} computes something that "
                "NVFP4Experts cannot. Load a copy made by `weight_tools convert --format bf16`."
            )
        self._fused = fused.numbered() if "w2" in leaves else fused
        blank = self._fused.blank()
        self._keys, has_bias = list(blank.state_dict()), blank.up_bias is not None
        for projection in blank._projections:
            for expert, leaf in itertools.product(numbers, projection.parts):
                shape = projection.part_rows, projection.columns
                contents.check(f"{name}.{expert}.{leaf}", *shape, has_bias)
        if norm := getattr(original, NORM, None):
            self.add_module(NORM, norm)
            if missing := {f"{name}.{n}" for n in self.state_dict()} - contents.index.specs.keys():
                raise lacking(sorted(missing))
        size = sum(buffer.nbytes for buffer in blank.buffers())
        self.register_buffer("room", torch.empty(size, dtype=torch.uint8, device="meta"), False)
        for leaf, stack in original.named_parameters(recurse=False):  # a model may initialise them
            setattr(self, leaf, stack.detach())

    def finish(self, contents: Contents, activations: str) -> Experts:
        """Read the experts, check their values and put them in their device's layout."""
        device = self.room.device
        prefix = f"{self.name}[{self._first}:]." if self._first else f"{self.name}."  # for errors
        del self.room
        experts = self._fused.blank(activations=activations)
        with contents.reading() as read:
            names = {prefix + key: renumbered(key, self.name, self._first) for key in self._keys}
            stored = {key: contents.as_ours(read, name) for key, name in names.items()}
        stored |= {
            key: bias.to(self._fused.module.down_proj.dtype)
            for key, bias in stored.items()
            if key.endswith(".bias")
        }
        experts._load_stored(stored, prefix, device, in_place=False)
        experts._modules.update(self._modules)  # any norm
        return experts.train(self.training)
