"""The one in-memory form of a quantized matrix, between checkpoints and backends."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.format import (
    BLOCK,
    E2M1_SIGN,
    MAX_SCALE_BYTE,
    WORD_COLUMNS,
    decode_e2m1,
    decode_e4m3,
    pack_scale_words,
    padded_columns,
    unpack_codes,
    unpack_scale_words,
)

STORED_NAMES = ("weight", "weight_scale", "weight_scale_2")
_REMEDY = "Fetch or quantize the checkpoint again."


@dataclass(frozen=True)
class NVFP4Weight:
    """An [N, K] matrix in NVFP4. K' is K rounded up to 64.

    The constructor trusts its arguments; `from_stored` checks them. Both take scales as words too.
    """

    codes: Tensor  # uint8 [N, K'/2]
    scales: Tensor  # uint8 [N, K'/16], E4M3 bytes
    global_scale: Tensor  # float32: a scalar, or [N] where fused parts each keep their own
    in_features: int

    def __post_init__(self) -> None:
        if self.scales.dtype in (torch.int32, torch.uint32):
            object.__setattr__(self, "scales", unpack_scale_words(self.scales))

    @property
    def out_features(self) -> int:
        return self.codes.shape[0]

    @classmethod
    def zeros(
        cls, out_features: int, in_features: int, device: torch.device | str | None = None
    ) -> NVFP4Weight:
        columns = padded_columns(in_features)
        return cls(
            torch.zeros(out_features, columns // 2, dtype=torch.uint8, device=device),
            torch.zeros(out_features, columns // BLOCK, dtype=torch.uint8, device=device),
            torch.ones((), dtype=torch.float32, device=device),
            in_features,
        )

    @classmethod
    def from_stored(
        cls,
        weight: Tensor,
        weight_scale: Tensor,
        weight_scale_2: Tensor,
        in_features: int | None = None,
        prefix: str = "",
        names: Sequence[str] = STORED_NAMES,
    ) -> NVFP4Weight:
        """Check a layer's stored tensors and wrap them. Errors name them as `prefix` + name.

        Scales may be uint32 words, or uint8 or E4M3 bytes; with bytes, as in a shard, the rows may
        end at any multiple of 16 columns.
        """
        codes_name, scales_name, global_name = (prefix + name for name in names)
        codes = _checked_codes(weight, codes_name)
        columns = codes.shape[1] * 2
        scales = _checked_scales(weight_scale, codes, scales_name)
        global_scale = _checked_global_scale(weight_scale_2, codes, global_name)
        if in_features is None:
            in_features = columns
        if not 0 <= in_features <= columns <= padded_columns(in_features):
            raise NVFP4Error(
                f"{codes_name} holds {columns} columns, but in_features={in_features} is stored "
                f"as {padded_columns(in_features)}. Give the layer's true in_features."
            )
        if missing := padded_columns(columns) - columns:
            codes, scales = pad(codes, (0, missing // 2)), pad(scales, (0, missing // BLOCK))
        return cls(codes.contiguous(), scales.contiguous(), global_scale, in_features)

    def check_padding(self, prefix: str = "") -> None:
        """Refuse a wider matrix that happens to be stored in the same shape as this one."""
        if self.codes.is_meta or self.in_features % WORD_COLUMNS == 0:
            return
        last_word = unpack_codes(self.codes[:, -WORD_COLUMNS // 2 :])
        if (last_word[:, self.in_features % WORD_COLUMNS :] % E2M1_SIGN).any():
            raise NVFP4Error(
                f"{prefix}weight has values beyond column {self.in_features}, where a layer with "
                f"in_features={self.in_features} stores zeros. Give the layer's true in_features."
            )

    def to_stored(self) -> dict[str, Tensor]:
        """The tensors of a checkpoint, by their names within the layer."""
        tensors = self.codes, pack_scale_words(self.scales), self.global_scale
        return dict(zip(STORED_NAMES, tensors, strict=True))

    def to(self, device: torch.device | str) -> NVFP4Weight:
        codes, scales = self.codes.to(device), self.scales.to(device)
        return NVFP4Weight(codes, scales, self.global_scale.to(device), self.in_features)

    def rows(self, span: slice) -> NVFP4Weight:
        """A view of some rows."""
        global_scale = self.global_scale[span] if self.global_scale.ndim else self.global_scale
        return NVFP4Weight(self.codes[span], self.scales[span], global_scale, self.in_features)

    def dequantize(self) -> Tensor:
        """The matrix as float32 [N, K]."""
        blocks = decode_e2m1(self.codes).unflatten(1, (self.scales.shape[1], BLOCK))
        blocks *= decode_e4m3(self.scales).unsqueeze(2)  # exact, so only the next step rounds
        return blocks.flatten(1)[:, : self.in_features] * self.global_scale.reshape(-1, 1)

    def to_floats(self, dtype: torch.dtype) -> Tensor:
        """The same in `dtype`, with only a few rows in float32 at a time."""
        matrix = self.codes.new_empty((self.out_features, self.in_features), dtype=dtype)
        for span in row_spans(self.out_features, self.in_features, 1 << 22):
            matrix[span] = self.rows(span).dequantize()
        return matrix


class Prepared(NamedTuple):
    """A matrix as one backend holds it. Only that backend knows the layout of the first two."""

    weight: Tensor
    weight_scale: Tensor
    weight_scale_2: Tensor  # the global scale, as in NVFP4Weight


def row_spans(rows: int, columns: int, elements: int, multiple: int = 1) -> Iterator[slice]:
    """Cut a matrix into runs of rows of about `elements` each, to bound temporary memory."""
    step = max(1, elements // max(1, columns) // multiple) * multiple
    return (slice(start, start + step) for start in range(0, rows, step))


def describe(tensor: Tensor) -> str:
    """A tensor's type and shape, for an error."""
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"


def _checked_codes(codes: Tensor, name: str) -> Tensor:
    if codes.dtype != torch.uint8 or codes.ndim != 2 or codes.shape[1] % (BLOCK // 2):
        raise NVFP4Error(
            f"{name} is {describe(codes)}; expected uint8 [N, K/2] with K a multiple of {BLOCK}. "
            + _REMEDY
        )
    return codes.detach()


def _checked_scales(stored: Tensor, codes: Tensor, name: str) -> Tensor:
    rows, blocks = codes.shape[0], codes.shape[1] * 2 // BLOCK
    is_scales = stored.dtype in (torch.uint32, torch.uint8, torch.float8_e4m3fn)
    if not is_scales or stored.ndim != 2 or len(stored) != rows or stored.nbytes != rows * blocks:
        expected = f"uint8 [{rows}, {blocks}]" if blocks % 4 else f"uint32 [{rows}, {blocks // 4}]"
        raise NVFP4Error(f"{name} is {describe(stored)}; expected {expected}. {_REMEDY}")
    stored = stored.detach().to(codes.device)
    scales = unpack_scale_words(stored) if stored.itemsize > 1 else stored.view(torch.uint8)
    if not scales.is_meta and (invalid := scales > MAX_SCALE_BYTE).any():
        row, block = invalid.nonzero()[0].tolist()
        raise NVFP4Error(
            f"{name} holds the byte {int(scales[row, block]):#04x} at row {row}, block {block}, "
            f"which is NaN or negative; scales run from 0x00 to {MAX_SCALE_BYTE:#04x}. {_REMEDY}"
        )
    return scales


def _checked_global_scale(stored: Tensor, codes: Tensor, name: str) -> Tensor:
    if stored.dtype != torch.float32 or (stored.numel() != 1 and stored.shape != (len(codes),)):
        raise NVFP4Error(f"{name} is {describe(stored)}; expected a float32 scalar. {_REMEDY}")
    scale = stored.detach().to(codes.device).contiguous()
    scale = scale.reshape(()) if scale.numel() == 1 else scale
    if scale.is_meta:
        return scale
    invalid = ~scale.isfinite() | (scale < 0)
    if (scale == 0).any():  # other tools store 0 for a matrix of zeros; elsewhere it is damage
        invalid = invalid | (scale == 0) & (codes & 0x77).bool().any(dim=1)
    if invalid.any():
        found = float(scale.expand(invalid.shape)[invalid][0])
        raise NVFP4Error(f"{name} is {found}; expected a finite, positive number. {_REMEDY}")
    return scale
