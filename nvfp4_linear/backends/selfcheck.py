"""The product that a kernel must get right on the user's own GPU before it is first used."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, Self

import torch
from torch import Tensor

from nvfp4_linear.backends.reference import ReferenceBackend
from nvfp4_linear.errors import KernelError
from nvfp4_linear.format import BLOCK, padded_columns
from nvfp4_linear.weight import NVFP4Weight

PLEASE_REPORT = "Please report it with `weight_tools doctor --json`."
_SCALE_BYTES = (0x30, 0x48)  # close enough that every product counts
# A sum may be off by a last place of bfloat16, and by this share of a typical sum. Leaving out one
# typical product of 4096 is four times as much.
_RELATIVE, _ABSOLUTE = 2.0**-7, 2.0**-8


class Trial(NamedTuple):
    x: Tensor
    weight: NVFP4Weight
    bias: Tensor
    expected: Tensor

    @classmethod
    def of(
        cls, shape: tuple[int, int, int], device: torch.device, dtype: torch.dtype, activations: str
    ) -> Self:
        """A product of `shape`, which is M, N and K. The CPU works out the answer."""
        tokens, rows, columns = shape
        stored, generator = padded_columns(columns), torch.Generator().manual_seed(0)

        def draw(low: int, high: int, *size: int) -> Tensor:
            return torch.randint(low, high, size, generator=generator, device="cpu")

        codes, scales = draw(0, 256, rows, stored // 2), draw(*_SCALE_BYTES, rows, stored // BLOCK)
        x = draw(-127, 128, tokens, columns) / 128
        gains = torch.ones(rows, device="cpu")
        if activations == "fp8":  # so few bits that the tensor cores' short accumulator drops none
            scales = scales % 8 + 8 * draw(5, 9, rows, 1)
            x = x.round()
            x[:, 0] = 1.75
        else:  # some rows have only zero and subnormal scales, and results as large as the others
            scales[::7], gains[::7] = scales[::7] % 8, 256
        weight = NVFP4Weight(codes.byte(), scales.byte(), draw(3, 9, rows) * gains / 512, columns)
        x = (x * draw(1, 4, tokens, 1)).to(dtype)
        bias = draw(-3, 4, rows).to(dtype)
        reference = ReferenceBackend()
        expected = reference.linear(
            x.float(), reference.prepare(weight), bias, rows, False, activations
        )
        return cls(x.to(device), weight.to(device), bias.to(device), expected.to(device))

    def judge(self, kernel: str, y: Tensor) -> None:
        judge(kernel, y, self.expected)


def judge(kernel: str, y: Tensor, expected: Tensor) -> None:
    """Raise `KernelError` unless `y` is as expected."""
    size = expected.abs()
    is_wrong = ~((y.float() - expected).abs() <= _RELATIVE * size + _ABSOLUTE * size.mean())
    if count := int(is_wrong.sum()):
        token, row = is_wrong.nonzero()[0].tolist()
        raise KernelError(
            f"The kernel {kernel} failed its self-check: {count} of {y.numel()} outputs are wrong, "
            f"such as {float(y[token, row]):g} for {float(expected[token, row]):g} at token "
            f"{token}, row {row}. {PLEASE_REPORT}"
        )


@contextmanager
def launching(kernel: str) -> Iterator[None]:
    """Turn the driver's refusal of a kernel into a `KernelError`."""
    try:
        yield
    except (KernelError, torch.OutOfMemoryError):
        raise
    except RuntimeError as error:
        raise KernelError(f"The kernel {kernel} could not run its self-check: {error}") from error
