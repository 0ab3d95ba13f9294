"""The host side of the kernels that can scale each token."""

from typing import Any

import torch
from torch import Tensor

from nvfp4_linear.backends.cuda.launch import Kernels, empty
from nvfp4_linear.backends.mma.layout import ATOM


class MMAKernels(Kernels):
    def options(self) -> dict[str, Any]:
        return super().options() | {"TokenScale": self.absent(torch.float32)}


class FP8Kernels(MMAKernels):
    def operand(self, x: Tensor) -> tuple[Tensor, dict[str, Any]]:
        tokens, columns = x.shape
        x8 = empty((tokens, columns + -columns % ATOM), torch.uint8)
        token_scales = empty((tokens,), torch.float32)
        self.helpers[0](x, x8, token_scales)
        return x8, {"TokenScale": token_scales}
