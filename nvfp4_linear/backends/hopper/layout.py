"""The Hopper weight layout: 64 x 64 bricks, in the order that a warpgroup's threads want them.

A matrix is int32 [N/64, K/64, 576], padded with zeros. A brick is 512 words of codes, then 64 of
scales, and is cut into four slices of 16 columns, one for each WGMMA. With thread = 4 q + t:

    word 4 thread + slice          the thread's 8 codes of that slice, as four pairs
        pair 0   row 2q       columns 2t, 2t + 1          pair 2   row 2q       columns 2t + 8, + 9
        pair 1   row 2q + 1   columns 2t, 2t + 1          pair 3   row 2q + 1   columns 2t + 8, + 9

    word 512 + 2q + slice / 2      the scales of two slices, shared by four threads
        | row 2q + 1, odd slice | row 2q + 1, even | row 2q, odd | row 2q, even |     byte 3 ... 0

WGMMA gives a thread rows r and r + 8. Here they stand for neighbours, so their results are too.

The bits of a code word are placed so that each pair is one or two instructions from being two
bfloat16s. Each half of the word holds a code of every pair, whose bits are s, e, f, m, high to low.

    bit    15  14  13  12  11  10   9   8   7   6   5   4   3   2   1   0
           s0  e2  f2  m2  e1  f1  m1  e0  f0  m0  s2* m3  s3  s1* e3  f3      * of the other half

A scale byte is the exponent and top three mantissa bits of scale x 2^7 as a float16. Unlike E4M3
that has no subnormals, so a shift makes a bfloat16 of it too.
"""

import functools

import torch
from torch import Tensor
from torch.nn.functional import pad

from nvfp4_linear.format import BLOCK, decode_e4m3, encode_e4m3
from nvfp4_linear.weight import NVFP4Weight, row_spans

BRICK = 64  # rows, and columns
CODE_WORDS = 512
BRICK_WORDS = 576
BRICK_BYTES = BRICK_WORDS * 4

# Where each pair's first code keeps m, f, e and s. The second code lies 16 bits further round.
_FIRST_CODE_BITS = ((6, 7, 8, 15), (9, 10, 11, 18), (12, 13, 14, 21), (4, 0, 1, 3))
_TO_BRICK = tuple(
    (bit + half) % 32 for bits in _FIRST_CODE_BITS for half in (0, 16) for bit in bits
)
_FROM_BRICK = tuple(_TO_BRICK.index(bit) for bit in range(32))

_STORED_CODES = "down q row across slice half t"
_BRICK_CODES = "down across q t slice half row"
_STORED_SCALES = "down q row across word odd"
_BRICK_SCALES = "down across q word row odd"
_AXIS_SIZES = {"q": 32, "row": 2, "slice": 4, "half": 2, "t": 4, "word": 2, "odd": 2}

_CHUNK_WEIGHTS = 1 << 23  # repacked at a time


def bricks_shape(out_features: int, in_features: int) -> tuple[int, int, int]:
    return -(-out_features // BRICK), -(-in_features // BRICK), BRICK_WORDS


def pack(weight: NVFP4Weight) -> Tensor:
    """The bricks that hold `weight`'s codes and block scales."""
    down, across, _ = shape = bricks_shape(weight.out_features, weight.in_features)
    bricks = weight.codes.new_empty(shape, dtype=torch.int32)
    for span in row_spans(down if across else 0, across * BRICK * BRICK, _CHUNK_WEIGHTS):
        rows = weight.rows(slice(span.start * BRICK, span.stop * BRICK))
        padding = (0, 0, 0, -rows.out_features % BRICK)
        codes = _reorder(pad(rows.codes, padding), across, _STORED_CODES, _BRICK_CODES)
        scales = _reorder(pad(rows.scales, padding), across, _STORED_SCALES, _BRICK_SCALES)
        halves = (decode_e4m3(scales) * 2**7).half().view(torch.int16)
        bricks[span, :, :CODE_WORDS] = _move_bits(codes, _TO_BRICK).view(-1, across, CODE_WORDS)
        scale_words = (halves >> 7).to(torch.uint8).view(torch.int32)
        bricks[span, :, CODE_WORDS:] = scale_words.view(-1, across, BRICK_WORDS - CODE_WORDS)
    return bricks


def unpack(bricks: Tensor, out_features: int) -> tuple[Tensor, Tensor]:
    """The codes and block scales that `pack` was given."""
    down, across, _ = bricks.shape
    codes = bricks.new_empty(out_features, across * BRICK // 2, dtype=torch.uint8)
    scales = bricks.new_empty(out_features, across * BRICK // BLOCK, dtype=torch.uint8)
    for span in row_spans(down if across else 0, across * BRICK * BRICK, _CHUNK_WEIGHTS):
        code_words, scale_words = bricks[span].tensor_split([CODE_WORDS], dim=2)
        code_bytes = _move_bits(code_words.contiguous().view(torch.uint8), _FROM_BRICK)
        halves = scale_words.contiguous().view(torch.uint8).to(torch.int16) << 7
        scale_bytes = encode_e4m3(halves.view(torch.float16).float() * 2**-7)
        rows = slice(span.start * BRICK, span.stop * BRICK)
        for target, stored in (
            (codes, _reorder(code_bytes.view(torch.uint8), across, _BRICK_CODES, _STORED_CODES)),
            (scales, _reorder(scale_bytes, across, _BRICK_SCALES, _STORED_SCALES)),
        ):
            target[rows] = stored.view(-1, target.shape[1])[: len(target[rows])]
    return codes, scales


def _reorder(data: Tensor, across: int, source: str, target: str) -> Tensor:
    """Bytes that lie along the `source` axes, as a flat run along the `target` axes."""
    sizes, axes = _AXIS_SIZES | {"down": -1, "across": across}, source.split()
    nested = data.reshape([sizes[axis] for axis in axes])
    return nested.permute([axes.index(axis) for axis in target.split()]).flatten()


def _move_bits(data: Tensor, places: tuple[int, ...]) -> Tensor:
    """An int32 for each four bytes, with their bit i at `places[i]`."""
    table, quads = _bit_table(places, data.device), data.view(-1, 4)
    words = table[0][quads[:, 0].int()]
    for byte in range(1, 4):
        words |= table[byte][quads[:, byte].int()]
    return words


@functools.cache
def _bit_table(places: tuple[int, ...], device: torch.device) -> Tensor:
    """What each value of each byte adds to the word, as int32 [4, 256]."""
    bits = torch.arange(256, device="cpu")[:, None] >> torch.arange(8, device="cpu") & 1
    return (bits << torch.tensor(places, device="cpu").view(4, 1, 8)).sum(dim=2).int().to(device)
