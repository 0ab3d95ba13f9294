"""Load experts from a checkpoint that is already NVFP4."""

from collections.abc import Iterator

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import RoutedExperts

from nvfp4_linear.checkpoint.base import Format
from nvfp4_linear.format import BLOCK, unpack_scale_words
from nvfp4_tl.vllm.checks import checked_global_scale, expect_codes, expect_scales
from nvfp4_tl.vllm.experts.loader import ExpertLoader
from nvfp4_tl.vllm.experts.share import Part


class StoredExpertLoader(ExpertLoader):
    """With `is_fused`, the checkpoint has 3-D tensors, as ModelOpt writes for Llama 4."""

    def __init__(self, form: Format, is_fused: bool) -> None:
        self.form = form
        self.is_fused = is_fused
        self.names = form.names
        # Llama 4 writes a fused global scale straight into the parameter. If that is missing, the
        # parameter stays 0, which is refused.
        self.required = form.names[: 2 if is_fused else 3]

    def load(self, layer: RoutedExperts, place: int, part: Part, kind: str, tensor: Tensor) -> None:
        name = f"{self.share.name(place, part)}.{kind}"
        shape = part.stored_rows, part.stored_columns
        if kind == self.names.codes:
            expect_codes(tensor, name, self.form, *shape)
            share = part.cut_blocks(tensor, BLOCK // 2)
        elif kind == self.names.scales:
            expect_scales(tensor, name, self.form, *shape)
            share = part.cut_blocks(unpack_scale_words(tensor.contiguous()), 1)
        else:
            share = checked_global_scale(tensor, name, self.form)
        self.slot(layer, place, part, kind).copy_(share)

    def pieces(
        self, kind: str, tensor: Tensor, part: Part, expert: int
    ) -> Iterator[tuple[int, Part, Tensor]]:
        """Fused scales come for gate and up together, and one global scale serves all experts."""
        siblings = self.share.parts_of(part.projection)
        if self.is_fused and kind == self.names.global_scale:
            yield from ((p, s, tensor) for p in range(len(self.share.experts)) for s in siblings)
        elif self.is_fused and tensor.shape[1:2] == (len(siblings) * part.stored_rows,):
            for sibling, rows in zip(siblings, torch.chunk(tensor, len(siblings), 1), strict=True):
                yield from super().pieces(kind, rows, sibling, expert)
        else:
            yield from super().pieces(kind, tensor, part, expert)
