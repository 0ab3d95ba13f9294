"""The host side of the kernels that can scale each token."""

from typing import Any

import torch

from nvfp4_linear.backends.cuda.fp8 import QuantizingKernels
from nvfp4_linear.backends.cuda.launch import Kernels


class MMAKernels(Kernels):
    def options(self) -> dict[str, Any]:
        return super().options() | {"TokenScale": self.absent(torch.float32, 1)}


class FP8Kernels(QuantizingKernels, MMAKernels):
    pass
