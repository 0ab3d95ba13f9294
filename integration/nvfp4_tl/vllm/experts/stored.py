"""Load experts from a checkpoint that is already NVFP4."""

import torch
from torch import Tensor

from nvfp4_linear.format import BLOCK
from nvfp4_linear.weight import STORED_NAMES
from nvfp4_tl.vllm.checks import checked_block_scales, checked_codes, checked_global_scale
from nvfp4_tl.vllm.experts.loader import ExpertLoader
from nvfp4_tl.vllm.experts.share import Part
from nvfp4_tl.vllm_internals import RoutedExperts


class StoredExpertLoader(ExpertLoader):
    required = STORED_NAMES

    def load(self, layer: RoutedExperts, place: int, part: Part, kind: str, tensor: Tensor) -> None:
        name = f"{self.share.name(place, part)}.{kind}"
        shape = part.stored_rows, part.stored_columns
        if kind == self.names.codes:
            share = part.cut_blocks(checked_codes(tensor, name, *shape), BLOCK // 2)
        elif kind == self.names.scales:
            share = part.cut_blocks(checked_block_scales(tensor, name, *shape), 1).view(torch.uint8)
        else:
            share = checked_global_scale(tensor, name)
        self.slot(layer, place, part, kind).copy_(share)
