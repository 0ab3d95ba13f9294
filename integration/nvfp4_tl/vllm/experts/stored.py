"""Load experts from a checkpoint that is already NVFP4."""

from torch import Tensor
from vllm.model_executor.layers.fused_moe import RoutedExperts

from nvfp4_linear.checkpoint.base import Format
from nvfp4_linear.format import BLOCK, unpack_scale_words
from nvfp4_tl.vllm.checks import checked_global_scale, expect_codes, expect_scales
from nvfp4_tl.vllm.experts.loader import ExpertLoader
from nvfp4_tl.vllm.experts.share import Part


class StoredExpertLoader(ExpertLoader):
    def __init__(self, form: Format) -> None:
        self.form = form
        self.names = form.names
        self.required = form.names[:3]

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
