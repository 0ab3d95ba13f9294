"""Load a linear from a checkpoint that is already NVFP4."""

import torch
from torch import Tensor
from torch.nn import Parameter
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.parameter import PerTensorScaleParameter

from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.format import BLOCK, WORD_COLUMNS, padded_columns, unpack_scale_words
from nvfp4_linear.weight import STORED_NAMES, NVFP4Weight
from nvfp4_tl.vllm import REMEDY
from nvfp4_tl.vllm.loader import Loader
from nvfp4_tl.vllm.shard import PartId

# --load-format dummy draws random codes. Under these scales they span +-0.001, like its floats.
DUMMY_SCALE_BYTE = 0x38  # 1.0
DUMMY_GLOBAL_SCALE = 0.001 / 6


class StoredLoader(Loader):
    """Loads whole blocks without padding, and scales as bytes, so a shard may end inside a word."""

    required = STORED_NAMES

    def create_parameters(self, layer: LinearBase) -> None:
        rows, blocks = self.shard.rows, _blocks(self.shard.columns)
        codes = torch.zeros(rows, blocks * BLOCK // 2, dtype=torch.uint8)
        scales = torch.zeros(rows, blocks, dtype=torch.uint8)
        part_scales = torch.ones(len(self.shard.parts), dtype=torch.float32)
        layer.weight = self.matrix_parameter(layer, codes)
        layer.weight_scale = self.matrix_parameter(layer, scales)
        layer.weight_scale_2 = PerTensorScaleParameter(
            data=part_scales, weight_loader=layer.weight_loader
        )
        layer.weight_scale.dummy_weight_value = DUMMY_SCALE_BYTE
        layer.weight_scale_2.dummy_weight_value = DUMMY_GLOBAL_SCALE

    def load(self, param: Parameter, kind: str, tensor: Tensor, part_id: PartId) -> None:
        rows, columns = self.shard.stored_rows(part_id), self.shard.stored_columns
        padded, blocks = padded_columns(columns), _blocks(columns)
        if kind == "weight":
            self.expect(tensor, kind, part_id, [torch.uint8], [rows, padded // 2])
            self._refuse_filled_padding(tensor, part_id)
            self.load_share(param, tensor[:, : blocks * BLOCK // 2], part_id)
        elif kind == "weight_scale":
            self.expect(tensor, kind, part_id, [torch.uint32], [rows, padded // WORD_COLUMNS])
            self.load_share(param, unpack_scale_words(tensor)[:, :blocks], part_id)
        else:
            self.expect(tensor.squeeze(), kind, part_id, [torch.float32], [])
            for part in self.shard.parts_for(part_id):
                param.data[part.index].copy_(tensor.squeeze())

    def assemble(self, layer: LinearBase) -> NVFP4Weight:
        codes, scales, part_scales = (getattr(layer, name).data for name in STORED_NAMES)
        row_scales = part_scales[0].repeat(self.shard.rows)
        for part, scale in zip(self.shard.parts, part_scales, strict=True):
            # Checked a part at a time, so that a bad value is refused under its own name.
            stored = codes[part.rows], scales[part.rows], scale
            NVFP4Weight.from_stored(*stored, self.shard.columns, prefix=f"{part.name}.")
            row_scales[part.rows] = scale
        is_shared = (part_scales == part_scales[0]).all()
        global_scale = part_scales[0].clone() if is_shared else row_scales
        return NVFP4Weight.from_stored(codes, scales, global_scale, self.shard.columns)

    def _refuse_filled_padding(self, codes: Tensor, part_id: PartId) -> None:
        """Weights in the padding mean that the checkpoint's layer is wider than the model's."""
        columns = self.shard.stored_columns
        if codes[:, (columns + 1) // 2 :].any():
            raise NVFP4Error(
                f"{self.shard.stored_name(part_id)}.weight has weights past the model's {columns} "
                f"columns; expected zeros there. {REMEDY}"
            )


def _blocks(columns: int) -> int:
    return -(-columns // BLOCK)
