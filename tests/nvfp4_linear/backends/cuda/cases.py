"""Products that every kernel holds exactly in any order, so that it must match every bit."""

import math
from typing import NamedTuple

import pytest
import torch
from torch import Tensor

from nvfp4_linear import fp8
from nvfp4_linear.backends import BACKENDS, hopper, mma, sm120
from nvfp4_linear.backends.cuda.schedule import Plan, Problem
from nvfp4_linear.backends.cuda.selfcheck import checked_kernels
from nvfp4_linear.format import BLOCK, decode_e2m1, pack_codes, padded_columns
from nvfp4_linear.weight import NVFP4Weight

DTYPES = [torch.bfloat16, torch.float16]
HOPPER, MMA, SM120, REFERENCE = (BACKENDS[n] for n in ("hopper", "mma", "sm120", "reference"))

_LACKS_FP8 = torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 9)
FROM_ADA = [pytest.mark.nvidia, pytest.mark.skipif(_LACKS_FP8, reason="needs FP8, from Ada on")]

# Each family, with the GPUs that run it. Hopper runs SM120's through the software twin.
FAMILIES = {
    "hopper": (hopper.A16, pytest.mark.nvidia(9)),
    "fp8": (hopper.FP8, pytest.mark.nvidia(9)),
    "mma": (mma.A16, pytest.mark.nvidia),
    "mma_fp8": (mma.FP8, FROM_ADA),
    "sm120": (sm120.FP4, pytest.mark.nvidia(9, 12)),
    "sm120_a16": (sm120.A16, pytest.mark.nvidia(9, 12)),
}
KERNELS = [
    pytest.param(family, tiling, marks=mark, id=f"{name}-{tiling}")
    for name, (family, mark) in FAMILIES.items()
    for tiling in family.costs.tilings
]
# Backends are called directly here, so Hopper runs SM120's too.
SETTINGS = [
    pytest.param(HOPPER, "a16", marks=pytest.mark.nvidia(9), id="hopper-a16"),
    pytest.param(HOPPER, "fp8", marks=pytest.mark.nvidia(9), id="hopper-fp8"),
    pytest.param(MMA, "a16", marks=pytest.mark.nvidia, id="mma-a16"),
    pytest.param(MMA, "fp8", marks=FROM_ADA, id="mma-fp8"),
    pytest.param(SM120, "fp4", marks=pytest.mark.nvidia(9, 12), id="sm120-fp4"),
]


def random_weight(
    rows: int, columns: int, device: str, scale_bytes: tuple[int, int] = (0, 127)
) -> NVFP4Weight:
    """Any codes, the padding's too, with a global scale for each row."""
    stored = padded_columns(columns)
    codes = torch.randint(256, (rows, stored // 2), dtype=torch.uint8, device=device)
    scales = torch.randint(*scale_bytes, (rows, stored // BLOCK), dtype=torch.uint8, device=device)
    return NVFP4Weight(codes, scales, 0.5 ** torch.randint(3, (rows,), device=device), columns)


def _drawn_from(values: list[int], like: Tensor) -> Tensor:
    return like.new_tensor(values)[torch.randint(len(values), like.shape, device=like.device)]


class Case(NamedTuple):
    x: Tensor
    weight: NVFP4Weight
    bias: Tensor
    activations: str = "a16"

    @classmethod
    def exact(cls, tokens, rows, columns, dtype, activations="a16") -> "Case":
        """No value needs rounding at this precision, and a sum of 16384 fits in 24 bits."""
        assert columns <= 16384
        x = torch.randint(-2, 3, (tokens, columns), device="cuda").float()
        bias = torch.randint(-50, 50, (rows,), device="cuda").to(dtype)
        weight = random_weight(rows, columns, "cuda", scale_bytes=(0x38, 0x48))
        if activations == "fp8":  # and a sum between promotions fits in FP8 WGMMA's 14 bits
            x[:, 0] = 7
            codes = _drawn_from([0, 3, 5, 7, 8, 11, 13, 15], weight.codes.repeat(1, 2))
            weight.codes.copy_(pack_codes(codes))
            weight.scales.copy_(_drawn_from([0x38, 0x40], weight.scales))
        if activations == "fp4":
            x = decode_e2m1(random_weight(tokens, columns, "cuda").codes)[:, :columns]
            x[:, ::BLOCK] = 6
            x[:, :BLOCK] *= 448  # so a token's scale is a power of two
            weight.codes[:, 1 : BLOCK // 2] = 0
            x /= 2.0 ** torch.randint(6, 9, (tokens, 1), device="cuda")
        return cls(x.to(dtype), weight, bias, activations)

    @classmethod
    def rounding(cls, tokens, rows, columns, dtype, activations="a16") -> "Case":
        """A case whose bits depend on the order of the sum."""
        case = cls.exact(tokens, rows, columns, dtype)
        return case._replace(x=torch.randn_like(case.x), activations=activations)

    @property
    def problem(self) -> Problem:
        return Problem(len(self.x), self.weight.out_features, self.weight.in_features)

    def through(self, backend, batch_invariant: bool = False) -> Tensor:
        operands = self.x, backend.prepare_for(self.weight, self.activations), self.bias
        return backend.linear(*operands, len(self.bias), batch_invariant, self.activations)

    def by_plans(self, family, plans: list[Plan], gated: bool = False) -> Tensor:
        """The kernel's output under each plan, checking that it writes nothing on either side."""
        operands = self.x, family.layout.prepare(self.weight, gated)
        kernels = checked_kernels(family, self.x.get_device(), self.x.dtype)
        fenced = self.x.new_full((len(plans), len(self.x) + 2, len(self.bias)), torch.nan)
        for plan, y in zip(plans, fenced[:, 1:-1], strict=True):
            kernels.multiply(kernels.launch(self.problem, plan), *operands, self.bias, y)
        assert fenced[:, 0].isnan().all() and fenced[:, -1].isnan().all()
        return fenced[:, 1:-1]


def awkward_tokens(columns: int, dtype: torch.dtype) -> Tensor:
    """On the CPU: every size, outliers, ties, zeros, infinities, NaN, and any finite bits."""
    least, most = math.log2(torch.finfo(dtype).tiny) - 6, math.log2(torch.finfo(dtype).max) - 3
    sized = torch.randn(300, columns) * torch.logspace(least, most, 300, base=2)[:, None]
    with_outliers = torch.randn(100, columns) * 10 ** torch.randn(100, columns).clamp(max=3)
    ties = torch.randint(-24, 25, (100, columns)) / 4
    ties[:, ::BLOCK], ties[:, 0] = 6, 6 * 448
    special = torch.randn(6, columns)
    special[0], special[1], special[2, 8:] = 0.0, -0.0, 0.0
    special[3:, 5] = torch.tensor([torch.inf, -torch.inf, torch.nan])
    any_bits = torch.randint(-(2**15), 2**15, (20, columns), dtype=torch.int16).view(dtype)
    return torch.cat([sized, with_outliers, ties, special, any_bits.nan_to_num().float()]).to(dtype)


def assert_rounds(kernels, x: Tensor) -> None:
    """As the reference does, with zeros for padding, and NaN in a token that was not finite."""
    x8, scales, _ = kernels.quantize(x.to(kernels.device))
    if kernels.on_hopper:  # as quantizer.py draws it
        x8 = x8.view(len(x), -1, 4, 4, 4).transpose(2, 3).flatten(1)
    found = fp8.FP8Matrix(x8.cpu().view(torch.float8_e4m3fn), scales.cpu().flatten()).dequantize()
    is_finite, columns = x.isfinite().all(dim=1), x.shape[1]
    assert torch.equal(found[is_finite, :columns], fp8.round_tokens(x).dequantize()[is_finite])
    assert not found[is_finite, columns:].any()
    assert found[~is_finite].isnan().any(dim=1).all()
