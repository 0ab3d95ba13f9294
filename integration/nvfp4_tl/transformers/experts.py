"""The quantized experts of a transformers model, while it loads and afterwards.

transformers would merge single experts into 3-D floats, so their tensors are read here instead.
"""

import itertools
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from nvfp4_linear import NVFP4Error, NVFP4Experts
from nvfp4_tl.transformers.activation import activation_of
from nvfp4_tl.transformers.contents import Contents

_FUSED = {"gate_up_proj", "up_proj", "down_proj", "gate_up_proj_bias", "up_proj_bias"}
_FUSED |= {"down_proj_bias"}
_PRESORTED = "Llama4TextExperts"


class Experts(NVFP4Experts):
    """Takes its arguments under the names that transformers' own experts give them."""

    def forward(
        self,
        hidden_states: Tensor,
        top_k_index: Tensor | None = None,
        top_k_weights: Tensor | None = None,
    ) -> Tensor:
        """Llama 4 gives no routing: its input is an equal run of weighted rows for each expert."""
        if top_k_index is None or top_k_weights is None:
            numbers = torch.arange(self.num_experts, device=hidden_states.device)
            top_k_index = numbers.repeat_interleave(len(hidden_states) // self.num_experts)[:, None]
            top_k_weights = torch.ones_like(top_k_index, dtype=torch.float32)
        return super().forward(hidden_states, top_k_index, top_k_weights)


class LoadingExperts(nn.Module):
    """Stands in for the experts. Its one buffer claims their memory in a device map."""

    room: Tensor

    def __init__(
        self, name: str, leaves: Collection[str], original: Any, contents: Contents
    ) -> None:
        super().__init__()
        self.name = name  # in the checkpoint
        fused = dict(original.named_parameters())
        is_presorted = type(original).__name__ == _PRESORTED
        is_usual = (hasattr(original, "has_gate") or is_presorted) and fused.keys() <= _FUSED
        is_usual = is_usual and not getattr(original, "has_post_expert_norm", False)
        if not is_usual or (activation := activation_of(original)) is None:
            raise NVFP4Error(
                f"{name} is quantized, but {type(original).__name__} computes something that "
                "NVFP4Experts cannot. Load a copy made by `weight_tools convert --format bf16`."
            )
        count, hidden_size, inner = fused["down_proj"].shape
        if is_presorted or original.is_transposed:
            hidden_size, inner = inner, hidden_size
        names = None
        if "w2" in leaves:
            names = ("w1", "w3", "w2") if activation.gated else ("w1", "w2")
        sizes, dtype = (count, hidden_size, inner), fused["down_proj"].dtype
        self._arguments = *sizes, "down_proj_bias" in fused, "meta", dtype
        self._settings: dict[str, Any] = {"activation": activation, "names": names}
        blank = Experts(*self._arguments, **self._settings)
        self._keys, has_bias = list(blank.state_dict()), blank.up_bias is not None
        for projection in blank._projections:
            for expert, leaf in itertools.product(range(count), projection.parts):
                shape = projection.part_rows, projection.columns
                contents.check(f"{name}.{expert}.{leaf}", *shape, has_bias)
        if f"{name}.{count}.{leaf}" in contents.index.layers:
            raise NVFP4Error(f"{name} holds more than the {count} experts that config.json gives.")
        size = sum(buffer.nbytes for buffer in blank.buffers())
        self.register_buffer("room", torch.empty(size, dtype=torch.uint8, device="meta"), False)

    def finish(self, contents: Contents, activations: str) -> Experts:
        """Read the experts, check their values and put them in their device's layout."""
        device, prefix = self.room.device, f"{self.name}."
        del self.room
        experts = Experts(*self._arguments, **self._settings, activations=activations)
        with contents.reading() as read:
            stored = {prefix + key: read(prefix + key) for key in self._keys}
        stored |= {
            key: bias.to(self._arguments[-1])
            for key, bias in stored.items()
            if key.endswith(".bias")
        }
        experts._load_stored(stored, prefix, device, in_place=False)
        return experts.train(self.training)
