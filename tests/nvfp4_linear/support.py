"""Oracles that share no code with the library, and the error that a layer is allowed."""

from pathlib import Path

import torch
from torch import Tensor, nn

from nvfp4_linear import NVFP4Linear

DATA = Path(__file__).parents[1] / "data"
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
CODE_VALUES = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]


def scale_value(byte: int) -> float:
    """E4M3, from its definition: an exponent bias of 7, and subnormals."""
    exponent, mantissa = divmod(byte, 8)
    return (1 + mantissa / 8) * 2.0 ** (exponent - 7) if exponent else mantissa / 8 * 2.0**-6


def decode_by_hand(weight: Tensor, weight_scale: Tensor, weight_scale_2: Tensor) -> Tensor:
    """Stored tensors as float32 [N, K'], one value at a time, as docs/format.md describes."""
    rows = []
    for codes, words in zip(weight.tolist(), weight_scale.tolist(), strict=True):
        row = []
        for column in range(2 * len(codes)):
            code = codes[column // 2] >> 4 * (column % 2) & 0xF
            byte = words[column // 64] >> 8 * (column // 16 % 4) & 0xFF
            row.append(CODE_VALUES[code] * scale_value(byte) * weight_scale_2.item())
        rows.append(row)
    return torch.tensor(rows, dtype=torch.float64).float()


def every_scale_with_every_code() -> tuple[Tensor, Tensor, Tensor]:
    """A stored [127, 64] matrix: row r has the scale byte r, and each block holds all 16 codes."""
    pairs = [code | (code + 1) << 4 for code in range(0, 16, 2)]
    weight = torch.tensor([pairs * 4] * 127, dtype=torch.uint8)
    words = torch.tensor([[byte * 0x01010101] for byte in range(127)], dtype=torch.uint32)
    return weight, words, torch.tensor(1.0)


def random_layer(
    in_features: int,
    out_features: int,
    device: str,
    dtype: torch.dtype = torch.bfloat16,
    bias: bool = True,
) -> NVFP4Linear:
    return NVFP4Linear.from_linear(nn.Linear(in_features, out_features, bias, device, dtype))


def same_bits(a: Tensor, b: Tensor) -> bool:
    bits_a, bits_b = (t.detach().cpu().contiguous().view(-1).view(torch.uint8) for t in (a, b))
    return a.dtype == b.dtype and a.shape == b.shape and torch.equal(bits_a, bits_b)


def same_state(a: nn.Module, b: nn.Module) -> bool:
    first, second = a.state_dict(), b.state_dict()
    return first.keys() == second.keys() and all(same_bits(first[k], second[k]) for k in first)


def assert_is_product(y: Tensor, x: Tensor, layer: NVFP4Linear) -> None:
    """`y` is x W^T + bias, summed in float32 and rounded once.

    Each of the K additions, the global scale, the bias and the dequantized weight may lose one
    float32 last place (tensor cores truncate). Rounding the result loses half a last place of its
    own type. A GPU backend treats float32 input as bfloat16, and may, like autocast, round the bias
    to the input's type.
    """
    assert (y.dtype, y.device) == (x.dtype, x.device)
    assert y.shape == (*x.shape[:-1], layer.out_features)
    is_gpu = layer.backend != "reference"
    if is_gpu and x.dtype == torch.float32:
        x = x.bfloat16()
    output = torch.finfo(x.dtype)
    bias = x.new_zeros(()) if layer.bias is None else layer.bias
    tensors = x, y, layer.dequantize(), bias, bias.to(x.dtype) if is_gpu else bias
    x, y, weight, bias, rounded_bias = (tensor.detach().cpu().double() for tensor in tensors)

    exact = x @ weight.T + bias
    magnitude = x.abs() @ weight.abs().T + bias.abs()
    summing = (layer.in_features + 3) * torch.finfo(torch.float32).eps * magnitude
    summing += (rounded_bias - bias).abs()
    rounding = output.eps / 2 * (exact.abs() + summing).clamp(min=output.smallest_normal)
    within = (y - exact).abs() <= summing + rounding
    assert within.all(), f"got {y[~within][:4]}, expected {exact[~within][:4]}"
