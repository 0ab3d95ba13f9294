"""The NVFP4 number formats and their packing.

    value = E2M1 code x E4M3 block scale x float32 global scale

A row of 64 columns is stored as 32 bytes of codes and one 32-bit word of scales:

    code byte j     | column 2j + 1 | column 2j |             high nibble | low nibble
    scale word      | 48..63 | 32..47 | 16..31 | 0..15 |      high byte ... low byte
"""

import torch
from torch import Tensor

BLOCK = 16  # columns that share one scale
WORD_COLUMNS = 64  # columns whose scales fill one word; stored rows are padded to this

E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E2M1_MAX = 6.0
E2M1_SIGN = 8
E4M3_MAX = 448.0
MAX_SCALE_BYTE = 0x7E  # 0x7F is NaN, and the bytes above it are negative


def padded_columns(in_features: int) -> int:
    """The columns that are stored for a row of `in_features`."""
    return -(-in_features // WORD_COLUMNS) * WORD_COLUMNS


def round_to_e2m1(magnitudes: Tensor) -> Tensor:
    """The nearest E2M1 value to each non-negative float32; ties go to the even code."""
    clipped = magnitudes.clamp(max=E2M1_MAX)
    binade = (clipped.view(torch.int32) & 0x7F800000).view(torch.float32).clamp_(min=1)
    # A float32 of 2^22 times the binade has half the binade as its last place: adding it rounds.
    return clipped.add_(binade, alpha=2**22).sub_(binade, alpha=2**22)


def encode_e2m1(values: Tensor) -> Tensor:
    """The nearest code to each float32, one a byte. Whatever rounds to zero gets code 0."""
    rounded = round_to_e2m1(values.abs())
    # The codes count halves up to 2, then whole numbers up to 4, then twos.
    codes = torch.minimum(rounded * 2, rounded + 2).clamp_(max=7).to(torch.uint8)
    return codes | ((values < 0) & (codes > 0)).to(torch.uint8) * E2M1_SIGN


def decode_e2m1(packed: Tensor) -> Tensor:
    """Packed codes [..., K/2] as float32 [..., K]."""
    nibbles = unpack_codes(packed).to(torch.int16)
    # Under a float16's sign and lowest exponent bits, a code is worth its value x 2^-14.
    halves = (nibbles & E2M1_SIGN) << 12 | (nibbles & 7) << 9
    return halves.view(torch.float16).float().mul_(2**14)


def encode_e4m3(values: Tensor) -> Tensor:
    """The nearest scale byte to each non-negative float32."""
    return values.clamp(max=E4M3_MAX).to(torch.float8_e4m3fn).view(torch.uint8)


def decode_e4m3(scale_bytes: Tensor) -> Tensor:
    """Valid scale bytes as float32."""
    return (scale_bytes.to(torch.int16) << 7).view(torch.float16).float().mul_(2**8)


def pack_codes(codes: Tensor) -> Tensor:
    """Codes [..., K], one a byte, as [..., K/2]."""
    return codes[..., 0::2] | codes[..., 1::2] << 4


def unpack_codes(packed: Tensor) -> Tensor:
    """Packed codes [..., K/2] as [..., K], one a byte."""
    return torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)


def pack_scale_words(scale_bytes: Tensor) -> Tensor:
    """Scale bytes [N, K/16] as uint32 [N, K/64], sharing their memory where possible."""
    words = scale_bytes.contiguous().view(-1).view(torch.uint32)  # flat, so that K may be 0
    return words.view(*scale_bytes.shape[:-1], scale_bytes.shape[-1] // words.itemsize)


def unpack_scale_words(words: Tensor) -> Tensor:
    """Scale words [N, K/64] as uint8 [N, K/16], sharing their memory where possible."""
    return words.unsqueeze(-1).view(torch.uint8).flatten(-2)
