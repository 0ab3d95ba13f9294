"""Load a linear from a checkpoint that is already NVFP4."""

import torch
from torch import Tensor
from torch.nn import Parameter
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.parameter import ModelWeightParameter, PerTensorScaleParameter
from vllm.model_executor.utils import move_parameter

from nvfp4_linear.checkpoint.base import Format
from nvfp4_linear.checkpoint.names import CONV1D_NAMES
from nvfp4_linear.format import BLOCK, unpack_scale_words
from nvfp4_linear.weight import STORED_NAMES, NVFP4Weight
from nvfp4_tl.vllm.checks import (
    FLOATS,
    checked_global_scale,
    expect,
    expect_codes,
    expect_scales,
    scales_per_row,
)
from nvfp4_tl.vllm.loader import Loader
from nvfp4_tl.vllm.shard import PartId

# --load-format dummy draws random codes. Under these scales they span +-0.001, like its floats.
DUMMY_SCALE_BYTE = 0x38  # 1.0
DUMMY_SCALES = {torch.float8_e4m3fn: 1.0, torch.uint32: DUMMY_SCALE_BYTE * 0x01010101}
DUMMY_GLOBAL_SCALE = 0.001 / 6


class StoredLoader(Loader):
    """Shards whole blocks without the padding, and scales as bytes, so a shard may cut a word.

    The parameters have the format's names and dtypes, which any model's `load_weights` can find.
    """

    def __init__(self, form: Format, takes_input_scale: bool) -> None:
        self.form = form
        self.takes_input_scale = takes_input_scale
        self.required = form.names[:3]

    def create_parameters(self, layer: LinearBase) -> None:
        names, rows, blocks = self.form.names, self.shard.rows, _blocks(self.shard.columns)
        codes = torch.zeros(rows, blocks * BLOCK // 2, dtype=torch.uint8)
        layer.register_parameter(names.codes, self.matrix_parameter(layer, codes))

        shape = rows, scales_per_row(self.form, self.shard.columns)
        scales = self.matrix_parameter(layer, torch.zeros(shape, dtype=self.form.scales_dtype))
        scales.weight_loader_numel = rows * blocks  # a reload counts what is copied
        scales.dummy_weight_value = DUMMY_SCALES[self.form.scales_dtype]
        layer.register_parameter(names.scales, scales)

        for name in [names.global_scale] + [names.input_scale] * self.takes_input_scale:
            ones = torch.ones(len(self.shard.parts), dtype=torch.float32)
            part_scales = PerTensorScaleParameter(data=ones, weight_loader=layer.weight_loader)
            part_scales.dummy_weight_value = DUMMY_GLOBAL_SCALE
            layer.register_parameter(name, part_scales)

    def load(self, param: Parameter, kind: str, tensor: Tensor, part_id: PartId) -> None:
        rows, columns = self.shard.stored_rows(part_id), self.shard.stored_columns
        name = self.tensor_name(part_id, kind)
        if kind == self.form.names.codes:
            tensor = self._as_stored(tensor)
            expect_codes(tensor, name, self.form, rows, columns)
            self.load_share(param, tensor[:, : _blocks(columns) * BLOCK // 2], part_id)
        elif kind == self.form.names.scales:
            expect_scales(tensor, name, self.form, rows, columns)
            as_bytes = _byte_parameter(param, self.shard.columns)
            self.load_share(as_bytes, _scale_bytes(tensor, columns), part_id)
        else:
            if kind == self.form.names.global_scale:
                tensor = checked_global_scale(tensor, name, self.form)
            else:  # the input scale, whose value has no use: each token gets a scale of its own
                expect(tensor.squeeze(), name, FLOATS, [])
            for part in self.shard.parts_for(part_id):
                param.data[part.index].copy_(tensor.squeeze())

    def assemble(self, layer: LinearBase) -> NVFP4Weight:
        for name, our_name in zip(self.required, STORED_NAMES, strict=True):
            if name != our_name:  # one parameter under both names, so it is held once
                move_parameter(layer, name, our_name)
        codes, words, part_scales = (getattr(layer, name).data for name in STORED_NAMES)
        scales = _scale_bytes(words, self.shard.columns)
        row_scales = part_scales[0].repeat(self.shard.rows)
        for part, scale in zip(self.shard.parts, part_scales, strict=True):
            # Checked a part at a time, so that a bad value is refused under its own name.
            stored = codes[part.rows], scales[part.rows], scale
            NVFP4Weight.from_stored(*stored, self.shard.columns, f"{part.name}.", self.required)
            row_scales[part.rows] = scale
        is_shared = (part_scales == part_scales[0]).all()
        global_scale = part_scales[0].clone() if is_shared else row_scales
        return NVFP4Weight.from_stored(codes, scales, global_scale, self.shard.columns)

    def _as_stored(self, codes: Tensor) -> Tensor:
        """vLLM's GPT-2 transposes a Conv1D's weight, but codes are [out, in] already."""
        is_transposed = codes.ndim == 2 and not codes.is_contiguous() and codes.T.is_contiguous()
        is_conv1d = self.shard.name.rpartition(".")[2] in CONV1D_NAMES
        return codes.T if is_conv1d and is_transposed else codes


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
