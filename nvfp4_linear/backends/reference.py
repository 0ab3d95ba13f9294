"""Plain PyTorch on any device: slow, and what every kernel is tested against."""

import torch
from torch import Tensor

from nvfp4_linear.backends.base import Backend, Prepared
from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.format import padded_columns
from nvfp4_linear.weight import NVFP4Weight, row_spans


class ReferenceBackend(Backend):
    name = "reference"
    summary = "plain PyTorch in float32, which is slow"

    def objection(self, device: torch.device) -> str | None:
        return None

    def prepare(self, weight: NVFP4Weight) -> Prepared:
        return Prepared(weight.codes, weight.scales, weight.global_scale)

    def restore(self, prepared: Prepared, out_features: int, in_features: int) -> NVFP4Weight:
        expected = (out_features, padded_columns(in_features) // 2)
        if prepared.weight.shape != expected:
            raise NVFP4Error(
                f"The weight has shape {list(prepared.weight.shape)}, but the reference backend "
                f"holds a {out_features} x {in_features} matrix as {list(expected)}. "
                "Load weights with load_state_dict."
            )
        return NVFP4Weight(*prepared, in_features)

    def linear(
        self,
        x: Tensor,
        prepared: Prepared,
        bias: Tensor | None,
        out_features: int,
        batch_invariant: bool,
    ) -> Tensor:
        tokens, in_features = x.shape
        weight = self.restore(prepared, out_features, in_features)
        y = x.new_empty(tokens, out_features)
        x = x.float()
        with torch.autocast(x.device.type, enabled=False):
            for span in row_spans(out_features, in_features, 1 << 19 if x.is_cpu else 1 << 24):
                product = x @ weight.rows(span).dequantize().T
                y[:, span] = product if bias is None else product + bias[span].float()
        return y
