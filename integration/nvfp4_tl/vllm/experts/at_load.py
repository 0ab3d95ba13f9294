"""Quantize experts as their 16- or 32-bit checkpoint loads."""

import torch
from torch import Tensor

from nvfp4_linear.format import BLOCK
from nvfp4_linear.quantize import absmax, global_scale_for, quantize
from nvfp4_tl.vllm.checks import FLOATS, expect
from nvfp4_tl.vllm.experts.loader import ExpertLoader
from nvfp4_tl.vllm.experts.share import DOWN, UP, Part, Share
from nvfp4_tl.vllm_internals import RoutedExperts


class QuantizingExpertLoader(ExpertLoader):
    """Quantizes each matrix as it arrives. A gate waits for its up, whose global scale it shares.

    That scale comes from the whole matrices, so the ranks agree on it without talking.
    """

    required = ("weight",)

    def attach(self, layer: RoutedExperts, share: Share) -> None:
        super().attach(layer, share)
        # By place and projection, each part's share in floats and its largest weight.
        self._waiting: dict[tuple[int, str], dict[Part, tuple[Tensor, Tensor]]] = {}
        for projection in UP, DOWN:  # a reload waits for as many elements as the layer declares
            for kind in self.names.scales, self.names.global_scale:
                getattr(layer, f"{projection}_{kind}").weight_loader_numel = 0

    def load(self, layer: RoutedExperts, place: int, part: Part, kind: str, tensor: Tensor) -> None:
        name = f"{self.share.name(place, part)}.{kind}"
        expect(tensor, name, FLOATS, [part.stored_rows, part.stored_columns])
        codes = self.slot(layer, place, part, self.names.codes)
        if codes.is_meta:  # a reload counts what is copied, and then comes again with real tensors
            codes.copy_(codes)
            return
        tensor = tensor.to(codes.device)
        arrived = self._waiting.setdefault((place, part.projection), {})
        arrived[part] = part.cut_blocks(tensor, BLOCK).clone(), absmax(tensor, name)
        if len(arrived) == len(self.share.parts_of(part.projection)):
            self._quantize(layer, place, self._waiting.pop((place, part.projection)))

    def check_complete(self, is_bypassed: bool) -> None:
        self._waiting.clear()
        super().check_complete(is_bypassed)

    def _quantize(
        self, layer: RoutedExperts, place: int, parts: dict[Part, tuple[Tensor, Tensor]]
    ) -> None:
        global_scale = global_scale_for(torch.stack([top for _, top in parts.values()]).max())
        for part, (floats, _) in parts.items():
            weight, blocks = quantize(floats, global_scale=global_scale), len(part.blocks)
            tensors = (
                weight.codes[:, : blocks * BLOCK // 2],
                weight.scales[:, :blocks],
                global_scale,
            )
            for kind, tensor in zip(self.names[:3], tensors, strict=True):
                self.slot(layer, place, part, kind).copy_(tensor)
