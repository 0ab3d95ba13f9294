"""The FP8 scheme: what `activations="fp8"` computes, on every backend.

    y = global scale x row's scale x token's scale x sum of products of E4M3 values

A token's float32 scale puts its largest value on 448.

A row of weights has the scale 6 / 2^n, so an FP8 weight is `code / 6 x block scale x 2^n`, rounded.
The codes 6, 3 and 1.5, which hold most of a matrix's energy, convert exactly. The exponent n brings
the row's largest block scale to between 224 and 448.

On gfx942 the same bytes mean half as much, and -0 is NaN: a kernel there multiplies by 4, and
turns -0 into 0.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from nvfp4_linear.format import BLOCK, E2M1_MAX, E4M3_MAX, decode_e2m1, decode_e4m3, encode_e4m3
from nvfp4_linear.weight import NVFP4Weight

MIN_AMAX = 2.0**-100  # a token of smaller activations is scaled as if it held this


class FP8Matrix(NamedTuple):
    values: Tensor  # float8_e4m3fn [rows, columns]
    scales: Tensor  # float32 [rows]

    def dequantize(self) -> Tensor:
        return self.values.float() * self.scales.unsqueeze(1)


def round_tokens(x: Tensor) -> FP8Matrix:
    """Activations [M, K] in FP8. A token with an infinity or a NaN comes back as NaN."""
    amax = x.abs().amax(dim=1).float().clamp(min=MIN_AMAX)
    # Dividing by a tensor is exact on every device; by a number, a GPU multiplies by its inverse.
    limit = amax.new_full((), E4M3_MAX)
    values = (x.float() * (limit / amax).unsqueeze(1)).to(torch.float8_e4m3fn)
    return FP8Matrix(values, amax / limit)


def round_weight(weight: NVFP4Weight) -> FP8Matrix:
    """A matrix in FP8, less its global scale."""
    normalized, exponents = normalize_rows(weight)
    scales = decode_e4m3(normalized.scales).repeat_interleave(BLOCK, dim=1)
    products = (decode_e2m1(weight.codes) * scales)[:, : weight.in_features]
    values = (products / products.new_full((), E2M1_MAX)).to(torch.float8_e4m3fn)
    return FP8Matrix(values, E2M1_MAX / _power_of_two(exponents))


def normalize_rows(weight: NVFP4Weight) -> tuple[NVFP4Weight, Tensor]:
    """`weight` with each row's block scales times 2^n, which is exact, and each n as uint8."""
    largest = decode_e4m3(pad(weight.scales, (0, 1), value=1).amax(dim=1))
    mantissas, exponents = torch.frexp(largest)  # 448 is 0.875 x 2^9
    exponents = (9 - exponents - (mantissas > 0.875).int()).to(torch.uint8)
    return _scale_rows(weight, _power_of_two(exponents)), exponents


def denormalize_rows(normalized: NVFP4Weight, exponents: Tensor) -> NVFP4Weight:
    """Undo `normalize_rows`, bit for bit."""
    return _scale_rows(normalized, 1 / _power_of_two(exponents))


def _scale_rows(weight: NVFP4Weight, factors: Tensor) -> NVFP4Weight:
    return replace(weight, scales=encode_e4m3(decode_e4m3(weight.scales).mul_(factors[:, None])))


def _power_of_two(exponents: Tensor) -> Tensor:
    return (1 << exponents.int()).float()
