"""The MI300 weight layout: 16 x 128 atoms, in the order that a wave's 64 lanes want them.

A matrix is int32 [N/16, K/128, 288], padded with zeros. An atom is 256 words of codes, then 32 of
scales. Each of its rows has eight blocks of 16 columns. Lane 16 q + r has two of row r:

    words 4 lane, 4 lane + 1       the codes of block q, eight columns a word
    words 4 lane + 2, 4 lane + 3   the codes of block q + 4
        byte j     | column j + 4 | column j |        so that a mask gives four neighbours

    16-bit half `lane` of the scales     | block q + 4 | block q |        E4M3, of normalized rows

An MFMA sums over the four lanes of a row. Which columns they hold does not matter, as long as the
lanes of a token hold the same ones.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.format import BLOCK, pack_codes, padded_columns, unpack_codes
from nvfp4_linear.fp8 import denormalize_rows, normalize_rows
from nvfp4_linear.weight import NVFP4Weight, Prepared, describe, row_spans

STRIP = 16  # an atom's rows
BLOCK_K = 128  # its columns
CODE_WORDS = 256
ATOM_WORDS = 288

_STORED_CODES = "down r across half q word nibble byte"
_ATOM_CODES = "down across q r half word byte nibble"
_STORED_SCALES = "down r across half q"
_ATOM_SCALES = "down across q r half"
_AXIS_SIZES = {"r": STRIP, "half": 2, "q": 4, "word": 2, "nibble": 2, "byte": 4}

_CHUNK_WEIGHTS = 1 << 23  # repacked at a time


def packed_shape(out_features: int, in_features: int) -> tuple[int, int, int]:
    return -(-out_features // STRIP), -(-in_features // BLOCK_K), ATOM_WORDS


def prepare(weight: NVFP4Weight) -> Prepared:
    """The atoms, each row's exponent, and the global scale as a vector."""
    normalized, exponents = normalize_rows(weight)
    return Prepared(pack(normalized), exponents, weight.global_scale.reshape(-1).contiguous())


def restore(prepared: Prepared, out_features: int, in_features: int) -> NVFP4Weight:
    check(prepared, out_features, in_features)
    atoms, exponents, scale = prepared
    codes, scales = unpack(atoms, out_features, in_features)
    return denormalize_rows(NVFP4Weight(codes, scales, scale.squeeze(0), in_features), exponents)


def check(
    prepared: Prepared, out_features: int, in_features: int, stacked: tuple[int, ...] = ()
) -> None:
    """Refuse what `prepare` did not give for such a matrix. A kernel sees only addresses."""
    atoms, exponents, scale = prepared
    expected = *stacked, *packed_shape(out_features, in_features)
    if not (
        (atoms.dtype, atoms.shape) == (torch.int32, expected)
        and (exponents.dtype, exponents.shape) == (torch.uint8, (*stacked, out_features))
        and scale.shape in ((*stacked, 1), (*stacked, out_features))
        and scale.dtype == torch.float32
        and all(each.is_contiguous() and each.device == atoms.device for each in prepared)
    ):
        raise NVFP4Error(
            f"The weight and its scales are {', '.join(map(describe, prepared))}, but the mi300 "
            f"backend holds a {out_features} x {in_features} matrix as int32 {list(expected)} "
            "with uint8 exponents and float32 scales, contiguous and on one device. "
            "Load weights with load_state_dict."
        )


def pack(weight: NVFP4Weight) -> Tensor:
    """The atoms that hold `weight`'s codes and block scales."""
    down, across, _ = shape = packed_shape(weight.out_features, weight.in_features)
    atoms = weight.codes.new_empty(shape, dtype=torch.int32)
    spare = across * BLOCK_K - padded_columns(weight.in_features)
    for span, rows in _spans(down, across):
        part = weight.rows(rows)
        below = -part.out_features % STRIP
        codes = pad(unpack_codes(part.codes), (0, spare, 0, below))
        scales = pad(part.scales, (0, spare // BLOCK, 0, below))
        codes = pack_codes(_reorder(codes, across, _STORED_CODES, _ATOM_CODES))
        scales = _reorder(scales, across, _STORED_SCALES, _ATOM_SCALES)
        for target, data in zip(_parts(atoms[span]), (codes, scales), strict=True):
            target.copy_(data.view(target.shape))
    return atoms


def unpack(atoms: Tensor, out_features: int, in_features: int) -> tuple[Tensor, Tensor]:
    """The codes and block scales that `pack` was given."""
    down, across, _ = atoms.shape
    whole = NVFP4Weight.zeros(out_features, in_features, atoms.device)
    for span, rows in _spans(down, across):
        codes, scales = _parts(atoms[span])
        codes = pack_codes(_reorder(unpack_codes(codes), across, _ATOM_CODES, _STORED_CODES))
        scales = _reorder(scales, across, _ATOM_SCALES, _STORED_SCALES)
        for target, data in ((whole.codes[rows], codes), (whole.scales[rows], scales)):
            padded = data.view(len(atoms[span]) * STRIP, -1)
            target.copy_(padded[: len(target), : target.shape[1]])
    return whole.codes, whole.scales


def _spans(down: int, across: int) -> list[tuple[slice, slice]]:
    """Runs of atoms down the matrix, each with its rows."""
    spans = row_spans(down if across else 0, across * STRIP * BLOCK_K, _CHUNK_WEIGHTS)
    return [(span, slice(span.start * STRIP, span.stop * STRIP)) for span in spans]


def _parts(atoms: Tensor) -> tuple[Tensor, ...]:
    """Views of the bytes of the codes, and of the scales."""
    return atoms.view(torch.uint8).tensor_split([CODE_WORDS * atoms.itemsize], dim=2)


def _reorder(data: Tensor, across: int, source: str, target: str) -> Tensor:
    """Values that lie along the `source` axes, as a flat run along the `target` axes."""
    sizes, axes = _AXIS_SIZES | {"down": -1, "across": across}, source.split()
    nested = data.reshape([sizes[axis] for axis in axes])
    return nested.permute([axes.index(axis) for axis in target.split()]).flatten()
