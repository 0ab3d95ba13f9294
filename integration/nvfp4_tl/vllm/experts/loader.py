"""Checked loading of the tensors of a layer's experts.

vLLM's loader crops a tensor that is too large and overlooks a missing one, and cannot cut a scale
word. So it is replaced. The parameters are named as vLLM expects, `w13_<kind>` and `w2_<kind>`:

    codes           uint8 [experts, rows, 8 blocks]
    block scales    uint8 [experts, rows, blocks]
    global scales   float32 [experts, parts]
    bias            [experts, rows]
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from types import MethodType

import torch
from torch import Tensor
from torch.nn import Parameter

from nvfp4_linear.checkpoint.base import OUR_NAMES
from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.format import BLOCK
from nvfp4_linear.moe.stack import join_rows
from nvfp4_linear.weight import NVFP4Weight
from nvfp4_tl.completeness import lacking
from nvfp4_tl.vllm.checks import FLOATS, expect, expect_finite
from nvfp4_tl.vllm.experts.share import DOWN, UP, Part, Share
from nvfp4_tl.vllm.stored import DUMMY_GLOBAL_SCALE, DUMMY_SCALE_BYTE
from nvfp4_tl.vllm_internals import RoutedExperts


class ExpertLoader(ABC):
    """Turns a checkpoint's tensors into this rank's share of each expert."""

    names = OUR_NAMES
    required: tuple[str, ...]  # the tensors that each part needs, besides any bias

    def attach(self, layer: RoutedExperts, share: Share) -> None:
        """Become the loader of `layer`, which is being built, and give it its parameters."""
        layer.nvfp4_loader = self  # LoRA replaces the layer's method
        self.share = share
        self.has_bias = layer.moe_config.has_bias
        self.received: set[tuple[int, str, str]] = set()  # an expert's place, part, kind of tensor
        self._places = {expert: place for place, expert in enumerate(share.experts)}
        for projection in UP, DOWN:
            for kind, (data, dummy) in self._blanks(projection, layer.params_dtype).items():
                parameter = Parameter(data, requires_grad=False)
                attributes = {"weight_loader": MethodType(_weight_loader, layer)}
                vars(parameter).update(attributes, dummy_weight_value=dummy)
                layer.register_parameter(f"{projection}_{kind}", parameter)

    @abstractmethod
    def load(self, layer: RoutedExperts, place: int, part: Part, kind: str, tensor: Tensor) -> None:
        """Check one whole tensor of one expert, and put this rank's share in the parameters."""

    def receive(
        self, layer: RoutedExperts, kind: str, tensor: Tensor, shard_id: str, expert: int
    ) -> bool:
        """Load a tensor of the checkpoint, and tell whether any of it was for this rank."""
        pieces = list(self.pieces(kind, tensor, self.share.parts[shard_id], expert))
        for place, part, piece in pieces:
            if kind == "bias":
                self._load_bias(layer, place, part, piece)
            else:
                self.load(layer, place, part, kind, piece)
            self.received.add((place, part.leaf, kind))
        return bool(pieces)

    def pieces(
        self, kind: str, tensor: Tensor, part: Part, expert: int
    ) -> Iterator[tuple[int, Part, Tensor]]:
        """The single tensors in `tensor` that are for this rank, each with its place and part."""
        if tensor.ndim != 3:
            singles = {expert: tensor}
        elif len(tensor) == len(self.share.experts):  # Llama 4 picks out this rank's itself
            singles = dict(zip(self.share.experts, tensor, strict=True))
        else:
            singles = dict(enumerate(tensor, start=expert))
        return ((self._places[e], part, one) for e, one in singles.items() if e in self._places)

    def slot(self, layer: RoutedExperts, place: int, part: Part, kind: str) -> Tensor:
        """The view of the parameters that holds one tensor of one part."""
        expert = getattr(layer, f"{part.projection}_{kind}").data[place]
        return expert[part.index if kind == self.names.global_scale else part.place]

    def check_complete(self, is_bypassed: bool) -> None:
        """Refuse the layer if tensors are missing. A reload starts afresh."""
        received, self.received = self.received, set()
        missing = [
            f"{self.share.name(place, part)}.{kind}"
            for place in range(len(self.share.experts))
            for part in self.share.parts.values()
            for kind in self.required + ("bias",) * self.has_bias
            if (place, part.leaf, kind) not in received
        ]
        if missing and (received or not is_bypassed):  # real weights may follow dummy ones
            raise lacking(missing)

    def matrix(self, layer: RoutedExperts, projection: str, place: int) -> NVFP4Weight:
        """One expert's projection, checked a part at a time so that a refusal names the part."""
        kinds, matrices = self.names[:3], []
        for part in self.share.parts_of(projection):
            codes, scales, global_scale = (self.slot(layer, place, part, kind) for kind in kinds)
            naming = f"{self.share.name(place, part)}.", kinds
            stored = codes, scales, global_scale, len(part.columns)
            matrices.append(NVFP4Weight.from_stored(*stored, *naming))
        return join_rows(matrices)

    def _blanks(
        self, projection: str, dtype: torch.dtype
    ) -> dict[str, tuple[Tensor, float | None]]:
        """Each parameter, and what --load-format dummy fills it with if not random numbers."""
        parts = self.share.parts_of(projection)
        experts, blocks = len(self.share.experts), len(parts[0].blocks)
        rows = len(parts) * len(parts[0].rows)
        codes = torch.zeros(experts, rows, blocks * BLOCK // 2, dtype=torch.uint8)
        scales = torch.zeros(experts, rows, blocks, dtype=torch.uint8)
        global_scales = torch.zeros(experts, len(parts), dtype=torch.float32)
        bias = {"bias": (torch.zeros(experts, rows, dtype=dtype), None)} if self.has_bias else {}
        return {
            self.names.codes: (codes, None),
            self.names.scales: (scales, DUMMY_SCALE_BYTE),
            self.names.global_scale: (global_scales, DUMMY_GLOBAL_SCALE),
            **bias,
        }

    def _load_bias(self, layer: RoutedExperts, place: int, part: Part, tensor: Tensor) -> None:
        name = f"{self.share.name(place, part)}.bias"
        expect(tensor, name, FLOATS, [part.stored_rows])
        expect_finite(tensor, name)
        if part.projection == DOWN and not self.share.adds_down_bias:
            tensor = torch.zeros_like(tensor)
        self.slot(layer, place, part, "bias").copy_(part.cut_rows(tensor))


def _weight_loader(
    layer: RoutedExperts,
    param: Parameter,
    loaded_weight: Tensor,
    weight_name: str,
    shard_id: str,
    expert_id: int,
    return_success: bool = False,
) -> bool:
    """Bound to the layer, with the arguments of vLLM's own loader, which reloading relies on."""
    kind = weight_name.rpartition(".")[2].partition("_")[2]
    loader = layer.nvfp4_loader
    if shard_id not in loader.share.parts or kind not in (*loader.required, "bias"):
        raise NVFP4Error(
            f"The model's loading code gives {weight_name} as {shard_id!r}, which nvfp4_tl does "
            "not know. Quantize the model with --ignore experts."
        )
    return loader.receive(layer, kind, loaded_weight, shard_id, expert_id)


vars(_weight_loader)["supports_moe_loading"] = True  # Llama 4 asks
