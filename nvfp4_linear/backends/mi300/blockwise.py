"""The FP8 blockwise scheme: what `activations="fp8"` computes, on every backend.

    y = global scale x sum over blocks of 128 columns of
        (token's scale x weight block's scale x sum of products of E4M3 values)

Each token has a float32 scale for every 128 columns, which puts its largest value on 448.

Weights have a scale for every 128 x 128 block, which is 6 over a power of two. So an FP8 weight is
`code / 6 x block scale x 2^n`, and the codes 6, 3 and 1.5, which hold most of a matrix's energy,
convert exactly. The power lifts the block's largest scale to between 224 and 448.

On gfx942 the same bytes mean half as much, and -0 is NaN: a kernel there multiplies by 4, and
turns -0 into 0.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from nvfp4_linear.format import BLOCK, E2M1_MAX, E4M3_MAX, decode_e2m1, decode_e4m3
from nvfp4_linear.weight import NVFP4Weight

FP8_BLOCK = 128  # columns that share a scale; for weights, rows too
LEAST_LARGEST = 2.0**-100  # a block of smaller activations is scaled as if it held this


class FP8Matrix(NamedTuple):
    values: Tensor  # float8_e4m3fn [rows, blocks, 128]
    scales: Tensor  # float32 [rows, blocks]

    def dequantize(self, columns: int) -> Tensor:
        return (self.values.float() * self.scales.unsqueeze(2)).flatten(1)[:, :columns]


def round_tokens(x: Tensor) -> FP8Matrix:
    """Activations [M, K] in FP8. A block with an infinity or a NaN comes back as NaN."""
    blocks = _blocks(x.float(), FP8_BLOCK)
    largest = blocks.abs().amax(dim=2).clamp(min=LEAST_LARGEST)
    # Dividing by a tensor is exact on every device; by a number, a GPU multiplies by its inverse.
    limit = largest.new_full((), E4M3_MAX)
    values = (blocks * (limit / largest).unsqueeze(2)).to(torch.float8_e4m3fn)
    return FP8Matrix(values, largest / limit)


def round_weight(weight: NVFP4Weight) -> FP8Matrix:
    """A matrix in FP8, less its global scale."""
    lifts = block_lifts(weight.scales).repeat_interleave(FP8_BLOCK, dim=0)[: weight.out_features]
    scales = _blocks(decode_e4m3(weight.scales), FP8_BLOCK // BLOCK) * lifts.unsqueeze(2)
    products = _blocks(decode_e2m1(weight.codes), FP8_BLOCK) * scales.repeat_interleave(BLOCK, 2)
    values = (products / products.new_full((), E2M1_MAX)).to(torch.float8_e4m3fn)
    return FP8Matrix(values, E2M1_MAX / lifts)


def block_lifts(scale_bytes: Tensor) -> Tensor:
    """The power of two of each 128 x 128 block, as float32 [N/128, K/128]."""
    largest = _blocks(_blocks(scale_bytes, FP8_BLOCK // BLOCK).amax(dim=2).T, FP8_BLOCK).amax(dim=2)
    headroom = E4M3_MAX / decode_e4m3(largest.T.clamp(min=1)).double()
    # The factor makes up for a quotient that was rounded to just under a power of two.
    return ((headroom * (1 + 2**-20)).float().view(torch.int32) & 0x7F800000).view(torch.float32)


def _blocks(matrix: Tensor, size: int) -> Tensor:
    padded = pad(matrix, (0, -matrix.shape[1] % size))
    return padded.unflatten(1, (padded.shape[1] // size, size))
