"""Plain PyTorch on any device: slow, and what every kernel is tested against."""

import torch
from torch import Tensor

from nvfp4_linear import fp8
from nvfp4_linear.backends.base import Backend
from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.format import padded_columns
from nvfp4_linear.fusion import Fusion, Step
from nvfp4_linear.precision import precision_of, searches
from nvfp4_linear.quantize.tokens import quantize_tokens
from nvfp4_linear.weight import NVFP4Weight, Prepared, row_spans


class ReferenceBackend(Backend):
    name = "reference"
    summary = "plain PyTorch in float32, which is slow"
    precisions = ("a16", "fp8", "fp4")  # the last two are imitated
    needs = "any device"

    def runs_on(self, arch: str) -> bool:
        return True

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
        activations: str = "auto",
    ) -> Tensor:
        tokens, in_features = x.shape
        weight = self.restore(prepared, out_features, in_features)
        y = x.new_empty(tokens, out_features)
        x = rounded_tokens(x, activations)
        elements = 1 << 19 if x.is_cpu else 1 << 24
        with torch.autocast(x.device.type, enabled=False):
            for span in row_spans(out_features, in_features, elements):
                product = x @ rounded_weight(weight.rows(span), activations).T
                y[:, span] = product if bias is None else product + bias[span].float()
        return y

    def fuses(
        self, fusion: Fusion, x: Tensor, prepared: Prepared, out_features: int, activations: str
    ) -> bool:
        """As on Hopper: a linear that rounds its input takes a whole norm, and others split it."""
        rounds = precision_of(activations) in ("fp8", "fp4")
        norm = Step.ADD_NORM if rounds else Step.ADD | Step.NORMALIZE
        return fusion.steps in norm | Step.ACTIVATE


def rounded_tokens(x: Tensor, activations: str) -> Tensor:
    """The float32 values that stand for x [M, K] at this precision."""
    if activations == "fp8":
        return fp8.round_tokens(x).dequantize()
    if precision_of(activations) == "fp4":
        return quantize_tokens(x, searches(activations)).dequantize()
    return x.float()


def rounded_weight(weight: NVFP4Weight, activations: str) -> Tensor:
    """The float32 values that stand for `weight` at this precision."""
    if activations == "fp8":
        return fp8.round_weight(weight).dequantize() * weight.global_scale.reshape(-1, 1)
    return weight.dequantize()
