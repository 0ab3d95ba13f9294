"""Load a linear from a checkpoint that is already NVFP4."""

import torch
from torch import Tensor
from torch.nn import Parameter

from nvfp4_linear.checkpoint.policy import CONV1D_NAMES
from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.format import BLOCK
from nvfp4_linear.weight import STORED_NAMES, NVFP4Weight
from nvfp4_tl.vllm.checks import (
    FLOATS,
    blocks_in,
    checked_block_scales,
    checked_codes,
    checked_global_scale,
)
from nvfp4_tl.vllm.loader import Loader
from nvfp4_tl.vllm.shard import PartId
from nvfp4_tl.vllm_internals import LinearBase, PerTensorScaleParameter

# --load-format dummy draws random codes. Under these scales they span +-0.001, like its floats.
DUMMY_SCALE_BYTE = 0x38  # 1.0
DUMMY_GLOBAL_SCALE = 0.001 / 6


class StoredLoader(Loader):
    """Shards whole blocks without the padding, and scales as bytes, so a shard may cut a word."""

    required = STORED_NAMES

    def create_parameters(self, layer: LinearBase) -> None:
        rows, blocks = self.shard.rows, blocks_in(self.shard.columns)
        codes = torch.zeros(rows, blocks * BLOCK // 2, dtype=torch.uint8)
        layer.weight = self.matrix_parameter(layer, codes)
        scales = torch.zeros(rows, blocks, dtype=torch.float8_e4m3fn)
        layer.weight_scale = self.matrix_parameter(layer, scales)
        layer.weight_scale.dummy_weight_value = 1.0
        ones = torch.ones(len(self.shard.parts), dtype=torch.float32)
        layer.weight_scale_2 = PerTensorScaleParameter(data=ones, weight_loader=layer.weight_loader)
        layer.weight_scale_2.dummy_weight_value = DUMMY_GLOBAL_SCALE

    def load(self, param: Parameter, kind: str, tensor: Tensor, part_id: PartId) -> None:
        shape = self.shard.stored_rows(part_id), self.shard.stored_columns
        name = self.tensor_name(part_id, kind)
        if not self.shard.name and tensor.dtype in FLOATS and kind == "weight":
            raise NVFP4Error(
                f"A layer of {list(shape)} is stored in floats, but vLLM's model does not tell its "
                "name, so it must be NVFP4. Quantize again without --ignore or --keep-sensitive."
            )
        if kind == "weight":
            self.load_share(param, checked_codes(self._as_stored(tensor), name, *shape), part_id)
        elif kind == "weight_scale":
            self.load_share(param, checked_block_scales(tensor, name, *shape), part_id)
        else:
            for part in self.shard.parts_for(part_id):
                param.data[part.index].copy_(checked_global_scale(tensor, name))

    def assemble(self, layer: LinearBase) -> NVFP4Weight:
        codes, scales, part_scales = (getattr(layer, name).data for name in STORED_NAMES)
        row_scales = part_scales[0].repeat(self.shard.rows)
        for part, scale in zip(self.shard.parts, part_scales, strict=True):
            # Checked a part at a time, so that a bad value is refused under its own name.
            stored = codes[part.rows], scales[part.rows], scale
            NVFP4Weight.from_stored(*stored, self.shard.columns, f"{part.name}.")
            row_scales[part.rows] = scale
        is_shared = (part_scales == part_scales[0]).all()
        global_scale = part_scales[0].clone() if is_shared else row_scales
        return NVFP4Weight.from_stored(codes, scales, global_scale, self.shard.columns)

    def _as_stored(self, codes: Tensor) -> Tensor:
        """vLLM's GPT-2 transposes a Conv1D's weight, but codes are [out, in] already."""
        is_transposed = codes.ndim == 2 and not codes.is_contiguous() and codes.T.is_contiguous()
        is_conv1d = self.shard.name.rpartition(".")[2] in CONV1D_NAMES
        return codes.T if is_conv1d and is_transposed else codes


def as_loaded(weight: NVFP4Weight, part_starts: list[int]) -> tuple[Tensor, Tensor, Tensor]:
    """On the CPU: whole blocks of codes, their scales' bytes, and each part's global scale."""
    blocks, last_row = blocks_in(weight.in_features), weight.out_features - 1
    by_row = weight.global_scale.expand(weight.out_features)
    part_scales = by_row[[min(start, last_row) for start in part_starts]]  # a part may be empty
    codes, scales = weight.codes[:, : blocks * BLOCK // 2], weight.scales[:, :blocks]
    return codes.cpu().contiguous(), scales.cpu().contiguous(), part_scales.cpu()
