"""Products that float32 holds exactly in any order, so that a kernel must match every bit."""

from typing import NamedTuple

import torch
from torch import Tensor

from nvfp4_linear.backends import BACKENDS
from nvfp4_linear.backends.hopper.cost import Plan
from nvfp4_linear.backends.hopper.launch import kernels_for
from nvfp4_linear.backends.hopper.schedule import Problem
from nvfp4_linear.format import BLOCK, padded_columns
from nvfp4_linear.weight import NVFP4Weight

DTYPES = [torch.bfloat16, torch.float16]
HOPPER, REFERENCE = BACKENDS["hopper"], BACKENDS["reference"]


def random_weight(
    rows: int, columns: int, device: str, scale_bytes: tuple[int, int] = (0, 127)
) -> NVFP4Weight:
    """Any codes, the padding's too, with a global scale for each row."""
    stored = padded_columns(columns)
    codes = torch.randint(256, (rows, stored // 2), dtype=torch.uint8, device=device)
    scales = torch.randint(*scale_bytes, (rows, stored // BLOCK), dtype=torch.uint8, device=device)
    return NVFP4Weight(codes, scales, 0.5 ** torch.randint(3, (rows,), device=device), columns)


class Case(NamedTuple):
    x: Tensor
    weight: NVFP4Weight
    bias: Tensor

    @classmethod
    def exact(cls, tokens: int, rows: int, columns: int, dtype: torch.dtype) -> "Case":
        """Products are multiples of 1/16 up to 45: any sum of 16384 fits in 24 bits."""
        assert columns <= 16384
        x = torch.randint(-2, 3, (tokens, columns), device="cuda").to(dtype)
        bias = torch.randint(-50, 50, (rows,), device="cuda").to(dtype)
        return cls(x, random_weight(rows, columns, "cuda", scale_bytes=(0x38, 0x48)), bias)

    @classmethod
    def rounding(cls, tokens: int, rows: int, columns: int, dtype: torch.dtype) -> "Case":
        """A case whose bits depend on the order of the sum."""
        case = cls.exact(tokens, rows, columns, dtype)
        return case._replace(x=torch.randn_like(case.x))

    @property
    def problem(self) -> Problem:
        return Problem(len(self.x), self.weight.out_features, self.weight.in_features)

    def through(self, backend, batch_invariant: bool = False) -> Tensor:
        prepared = backend.prepare(self.weight)
        return backend.linear(self.x, prepared, self.bias, len(self.bias), batch_invariant)

    def by_plans(self, plans: list[Plan]) -> Tensor:
        """The kernel's output under each plan, checking that it writes nothing on either side."""
        bricks, _, scale = HOPPER.prepare(self.weight)
        kernels = kernels_for(self.x.get_device(), self.x.dtype)
        fenced = self.x.new_full((len(plans), len(self.x) + 2, len(self.bias)), torch.nan)
        for plan, y in zip(plans, fenced[:, 1:-1], strict=True):
            kernels.launch(self.problem, plan)(self.x, bricks, scale, self.bias, y)
        assert fenced[:, 0].isnan().all() and fenced[:, -1].isnan().all()
        return fenced[:, 1:-1]
