"""Load a linear from a checkpoint that is already NVFP4."""

import torch
from torch import Tensor
from torch.nn import Parameter
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.parameter import ModelWeightParameter, PerTensorScaleParameter

from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.format import BLOCK, WORD_COLUMNS, padded_columns, unpack_scale_words
from nvfp4_linear.weight import STORED_NAMES, NVFP4Weight
from nvfp4_tl.vllm import REMEDY
from nvfp4_tl.vllm.loader import Loader
from nvfp4_tl.vllm.shard import PartId

# --load-format dummy draws random codes. Under these scales they span +-0.001, like its floats.
DUMMY_SCALE_WORD = 0x38383838  # four times 1.0
DUMMY_GLOBAL_SCALE = 0.001 / 6


class StoredLoader(Loader):
    """Shards whole blocks without the padding, and scales as bytes, so a shard may cut a word."""

    required = STORED_NAMES

    def create_parameters(self, layer: LinearBase) -> None:
        rows, blocks = self.shard.rows, _blocks(self.shard.columns)
        codes = torch.zeros(rows, blocks * BLOCK // 2, dtype=torch.uint8)
        words = padded_columns(self.shard.columns) // WORD_COLUMNS
        scales = torch.zeros(rows, words, dtype=torch.uint32)
        part_scales = torch.ones(len(self.shard.parts), dtype=torch.float32)
        layer.weight = self.matrix_parameter(layer, codes)
        layer.weight_scale = self.matrix_parameter(layer, scales)
        layer.weight_scale_2 = PerTensorScaleParameter(
            data=part_scales, weight_loader=layer.weight_loader
        )
        layer.weight_scale.weight_loader_numel = rows * blocks  # a reload counts what is copied
        layer.weight_scale.dummy_weight_value = DUMMY_SCALE_WORD
        layer.weight_scale_2.dummy_weight_value = DUMMY_GLOBAL_SCALE

    def load(self, param: Parameter, kind: str, tensor: Tensor, part_id: PartId) -> None:
        rows, columns = self.shard.stored_rows(part_id), self.shard.stored_columns
        padded = padded_columns(columns)
        if kind == "weight":
            self.expect(tensor, kind, part_id, [torch.uint8], [rows, padded // 2])
            self._refuse_filled_padding(tensor, part_id)
            self.load_share(param, tensor[:, : _blocks(columns) * BLOCK // 2], part_id)
        elif kind == "weight_scale":
            self.expect(tensor, kind, part_id, [torch.uint32], [rows, padded // WORD_COLUMNS])
            as_bytes = _byte_parameter(param, self.shard.columns)
            self.load_share(as_bytes, _scale_bytes(tensor, columns), part_id)
        else:
            self.expect(tensor.squeeze(), kind, part_id, [torch.float32], [])
            for part in self.shard.parts_for(part_id):
                param.data[part.index].copy_(tensor.squeeze())

    def assemble(self, layer: LinearBase) -> NVFP4Weight:
        codes, words, part_scales = (getattr(layer, name).data for name in STORED_NAMES)
        scales = _scale_bytes(words, self.shard.columns)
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


def _byte_parameter(words: ModelWeightParameter, columns: int) -> ModelWeightParameter:
    """A view for vLLM to shard into. The parameter itself keeps the checkpoint's dtype."""
    data = _scale_bytes(words.data, columns)
    view = ModelWeightParameter(data=data, output_dim=0, input_dim=1, weight_loader=None)
    view.tp_rank = words.tp_rank
    return view


def _scale_bytes(words: Tensor, columns: int) -> Tensor:
    """A view of the scales of the first `columns`."""
    return unpack_scale_words(words)[:, : _blocks(columns)]


def _blocks(columns: int) -> int:
    return -(-columns // BLOCK)
