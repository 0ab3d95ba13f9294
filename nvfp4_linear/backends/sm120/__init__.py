"""The backend for SM120 and SM121, which multiply NVFP4 as it is stored."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from nvfp4_linear.backends import mma
from nvfp4_linear.backends.chips import capability
from nvfp4_linear.backends.cuda.backend import CudaBackend
from nvfp4_linear.backends.cuda.cost import CostModel
from nvfp4_linear.backends.cuda.family import Family
from nvfp4_linear.backends.cuda.launch import empty
from nvfp4_linear.backends.mma.launch import MMAKernels
from nvfp4_linear.backends.sm120.layout import ATOMS, TOKEN_ATOMS
from nvfp4_linear.backends.sm120.tiling import TILINGS
from nvfp4_linear.precision import precision_of, searches

# Up to this many tokens, 16-bit MMAs keep up with an RTX 5090's memory, by its published rates:
# 209 TFLOP/s and 1.79 TB/s. The other chips of the family have more arithmetic for each byte.
FEW_TOKENS = 32


class FP4Kernels(MMAKernels):
    def operand(self, x: Tensor) -> tuple[Tensor, dict[str, Any]]:
        atoms = empty(TOKEN_ATOMS.packed_shape(*x.shape), torch.int32)
        token_scales = empty((len(x),), torch.float32)
        self.helpers[0](x, atoms, token_scales)
        return atoms, {"TokenScale": token_scales}


FP4 = Family(
    "sm120.kernel",
    "fp4",
    ATOMS,
    CostModel(TILINGS, mma.RATES, token_bytes=9 / 16),
    FP4Kernels,
    helpers=(("sm120.quantizer", "rtn"),),
)
FP4_SEARCH = dataclasses.replace(
    FP4, activations="fp4-search", helpers=(("sm120.quantizer", "four_or_six"),)
)
A16 = dataclasses.replace(mma.A16, module="sm120.a16", layout=ATOMS)
_NARROW = {t: cost for t, cost in A16.costs.tilings.items() if t.block_m <= FEW_TOKENS}
A16_FOR_FEW = dataclasses.replace(A16, costs=CostModel(_NARROW, mma.RATES))


class SM120Backend(CudaBackend):
    name = "sm120"
    summary = "TileLang block-scaled FP4 kernels, and mma.sync for 16-bit or FP8 activations"
    precisions = ("a16", "fp8", "fp4")
    needs = "an NVIDIA GPU of compute capability 12.x"

    def runs_on(self, arch: str) -> bool:
        return capability(arch)[0] == 12

    def families(self, activations: str) -> tuple[Family, ...]:
        fp4 = FP4_SEARCH if searches(activations) else FP4
        if (precision := precision_of(activations)) == "auto":
            return fp4, A16_FOR_FEW
        return ({"a16": A16, "fp8": mma.FP8, "fp4": fp4}[precision],)

    def choose_family(self, tokens: int, batch_invariant: bool, activations: str) -> Family:
        if precision_of(activations) == "auto" and tokens <= FEW_TOKENS and not batch_invariant:
            return A16_FOR_FEW
        return self.families(activations)[0]
