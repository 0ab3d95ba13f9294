"""Repack weights into the order that a kernel's threads want them, and back.

A layout cuts a matrix into strips of `height` rows and each strip into atoms of 64 columns, padded
with zeros. It is int32 [strips, atoms across, words]: an atom's codes, then its scales.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from nvfp4_linear.backends.cuda.tiling import ROW_ALIGNMENT
from nvfp4_linear.format import BLOCK, WORD_COLUMNS, decode_e4m3, encode_e4m3
from nvfp4_linear.fp8 import denormalize_rows, normalize_rows
from nvfp4_linear.weight import NVFP4Weight, Prepared, row_spans

E5M3_GAIN = 2.0**7  # scales are held this much larger, and 16-bit operands come out smaller
_CHUNK_WEIGHTS = 1 << 23  # repacked at a time

# Where each pair's first code keeps m, f, e and s. The second code lies 16 bits further round.
_FIRST_CODE_BITS = ((6, 7, 8, 15), (9, 10, 11, 18), (12, 13, 14, 21), (4, 0, 1, 3))
_FP8_SIGN_BITS = (7, 15, 23, 31, 3, 11, 19, 27)
# The `code_bits` that decode.py reads: for 16-bit operands, and for FP8 ones.
PAIR_BITS = tuple(
    (bit + half) % 32 for bits in _FIRST_CODE_BITS for half in (0, 16) for bit in bits
)
FP8_BITS = tuple(
    bit for c, sign in enumerate(_FP8_SIGN_BITS) for bit in (4 * c, 4 * c + 1, 4 * c + 2, sign)
)


@dataclass(frozen=True, eq=False)
class Layout:
    height: int
    # The axes of the bytes, outermost first, as stored and as packed. "down" and "across" count
    # atoms, and the other axes have `axis_sizes`.
    code_axes: tuple[str, str]
    scale_axes: tuple[str, str]
    axis_sizes: Mapping[str, int]
    code_bits: tuple[int, ...]  # where each bit of four code bytes goes in their word
    scales_as_e5m3: bool = False  # or else as they are stored
    normalizes_rows: bool = False  # as FP8 needs
    pairs_gated_rows: bool = False  # each gate row is followed by its up row

    def prepare(self, weight: NVFP4Weight, gated: bool = False) -> Prepared:
        """The atoms, the exponents of normalized rows, and the global scale as a vector.

        The exponents are uint8 [N / parts or 0, parts]. Two parts mark that rows are paired.
        """
        scale, exponents, parts = weight.global_scale.reshape(-1), weight.scales.new_empty(0), 1
        if self.normalizes_rows:
            weight, exponents = normalize_rows(weight)
        if gated and self.pairs_gated_rows and weight.out_features % (2 * ROW_ALIGNMENT) == 0:
            weight, parts = _transpose_rows(weight, (2, -1)), 2
        return Prepared(self.pack(weight), exponents.view(len(exponents) // parts, parts), scale)

    def restore(self, prepared: Prepared, rows: int, columns: int) -> NVFP4Weight:
        atoms, exponents, scale = prepared
        weight = NVFP4Weight(*self.unpack(atoms, rows), scale.squeeze(0), columns)
        if exponents.shape[1] == 2:
            weight = _transpose_rows(weight, (-1, 2))
        return denormalize_rows(weight, exponents.flatten()) if self.normalizes_rows else weight

    @property
    def code_words(self) -> int:
        return self.height * WORD_COLUMNS // 8

    @property
    def words(self) -> int:
        return self.code_words + self.height

    def packed_shape(self, rows: int, columns: int) -> tuple[int, int, int]:
        return -(-rows // self.height), -(-columns // WORD_COLUMNS), self.words

    def pack(self, weight: NVFP4Weight) -> Tensor:
        """The atoms that hold `weight`'s codes and block scales."""
        shape = self.packed_shape(weight.out_features, weight.in_features)
        atoms, across = weight.codes.new_empty(shape, dtype=torch.int32), shape[1]
        for strips, span in self._chunks(atoms):
            rows = weight.rows(span)
            padding = (0, 0, 0, -rows.out_features % self.height)
            codes = self._reorder(pad(rows.codes, padding), across, *self.code_axes)
            scales = self._reorder(pad(rows.scales, padding), across, *self.scale_axes)
            code_words, scale_words = atoms[strips].tensor_split([self.code_words], dim=2)
            code_words.copy_(_move_bits(codes, self.code_bits).view_as(code_words))
            scales = _to_e5m3(scales) if self.scales_as_e5m3 else scales
            scale_words.copy_(scales.view(torch.int32).view_as(scale_words))
        return atoms

    def unpack(self, atoms: Tensor, rows: int) -> tuple[Tensor, Tensor]:
        """The codes and block scales that `pack` was given."""
        across, stored_bits = atoms.shape[1], tuple(map(self.code_bits.index, range(32)))
        codes = atoms.new_empty(rows, across * WORD_COLUMNS // 2, dtype=torch.uint8)
        scales = atoms.new_empty(rows, across * WORD_COLUMNS // BLOCK, dtype=torch.uint8)
        for strips, span in self._chunks(atoms):
            code_words, scale_words = atoms[strips].tensor_split([self.code_words], dim=2)
            code_bytes = _bytes(_move_bits(_bytes(code_words), stored_bits))
            held = _bytes(scale_words)
            for target, data, axes in (
                (codes, code_bytes, self.code_axes),
                (scales, _from_e5m3(held) if self.scales_as_e5m3 else held, self.scale_axes),
            ):
                stored = self._reorder(data, across, *axes[::-1]).view(-1, target.shape[1])
                target[span] = stored[: len(target[span])]
        return codes, scales

    def _chunks(self, atoms: Tensor) -> list[tuple[slice, slice]]:
        """Runs of strips, each with its rows."""
        down, across, _ = atoms.shape
        runs = row_spans(down if across else 0, across * WORD_COLUMNS * self.height, _CHUNK_WEIGHTS)
        return [(run, slice(run.start * self.height, run.stop * self.height)) for run in runs]

    def _reorder(self, data: Tensor, across: int, source: str, target: str) -> Tensor:
        """Bytes that lie along the `source` axes, as a flat run along the `target` axes."""
        sizes, axes = {**self.axis_sizes, "down": -1, "across": across}, source.split()
        nested = data.reshape([sizes[axis] for axis in axes])
        return nested.permute([axes.index(axis) for axis in target.split()]).flatten()


def _to_e5m3(scale_bytes: Tensor) -> Tensor:
    """The exponent and top three mantissa bits of scale x 2^7 as a float16.

    Unlike E4M3 that has no subnormals, so a shift makes a bfloat16 of it too.
    """
    return ((decode_e4m3(scale_bytes) * E5M3_GAIN).half().view(torch.int16) >> 7).to(torch.uint8)


def _from_e5m3(held: Tensor) -> Tensor:
    return encode_e4m3((held.to(torch.int16) << 7).view(torch.float16).float() / E5M3_GAIN)


def _transpose_rows(weight: NVFP4Weight, grid: tuple[int, int]) -> NVFP4Weight:
    """Of the codes and the block scales. A global scale for each row stays in the stored order."""
    codes, scales = (
        rows.unflatten(0, grid).transpose(0, 1).flatten(0, 1)
        for rows in (weight.codes, weight.scales)
    )
    return replace(weight, codes=codes, scales=scales)


def _bytes(words: Tensor) -> Tensor:
    return words.flatten().view(torch.uint8)


def _move_bits(data: Tensor, places: tuple[int, ...]) -> Tensor:
    """An int32 for each four bytes, with their bit i at `places[i]`."""
    table = _bit_table(places, data.is_cuda).to(data.device, non_blocking=True)
    quads = data.view(-1, 4)
    words = table[0][quads[:, 0].int()]
    for byte in range(1, 4):
        words |= table[byte][quads[:, byte].int()]
    return words


@functools.cache
def _bit_table(places: tuple[int, ...], is_pinned: bool) -> Tensor:
    """What each value of each byte adds to the word, as int32 [4, 256].

    It stays on the CPU: when vLLM sleeps, it discards what was put on the GPU while weights loaded.
    """
    bits = torch.arange(256, device="cpu")[:, None] >> torch.arange(8, device="cpu") & 1
    table = (bits << torch.tensor(places, device="cpu").view(4, 1, 8)).sum(dim=2).int()
    return table.pin_memory() if is_pinned else table
