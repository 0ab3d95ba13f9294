"""The backend for H100 and H200: weights decoded in registers and fed to WGMMA."""

from nvfp4_linear.backends.cuda.backend import CudaBackend
from nvfp4_linear.backends.cuda.cost import CostModel, Rates
from nvfp4_linear.backends.cuda.family import Family
from nvfp4_linear.backends.hopper.launch import FP8Kernels, HopperKernels
from nvfp4_linear.backends.hopper.layout import A16_LAYOUT, FP8_LAYOUT
from nvfp4_linear.backends.hopper.tiling import A16_TILINGS, FP8_TILINGS

_FP8_RATES = Rates(
    launch=3200,
    work_tile=1060,
    output=0.058,
    signal=980,
    send=0.025,
    collect=0.071,
    read=1.12,
    throttle=1.23,
    reread=1.4e-4,
)
A16 = Family("hopper.kernel", "a16", A16_LAYOUT, CostModel(A16_TILINGS), HopperKernels)
FP8 = Family(
    "hopper.kernel",
    "fp8",
    FP8_LAYOUT,
    CostModel(FP8_TILINGS, _FP8_RATES, token_bytes=1),
    FP8Kernels,
    helpers=FP8Kernels.quantizers(),
)


class HopperBackend(CudaBackend):
    name = "hopper"
    summary = "TileLang WGMMA kernels"
    precisions = ("a16", "fp8")
    needs = "an NVIDIA GPU of compute capability 9.0"

    def runs_on(self, arch: str) -> bool:
        return arch == "sm_90a"

    def families(self, activations: str) -> tuple[Family, ...]:
        return (FP8 if activations == "fp8" else A16,)
