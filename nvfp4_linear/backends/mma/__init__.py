"""The backend for any NVIDIA GPU from Ampere on: weights decoded in registers for `mma.sync`."""

from nvfp4_linear.backends.chips import capability
from nvfp4_linear.backends.cuda.backend import CudaBackend
from nvfp4_linear.backends.cuda.cost import CostModel, Rates
from nvfp4_linear.backends.cuda.family import Family
from nvfp4_linear.backends.mma.launch import FP8Kernels, MMAKernels
from nvfp4_linear.backends.mma.layout import A16_LAYOUT, FP8_LAYOUT
from nvfp4_linear.backends.mma.tiling import A16_TILINGS, FP8_TILINGS

# Fitted on an H100. What counts on other GPUs is how the plans compare, which should be alike.
RATES = Rates(
    launch=2500,
    work_tile=770,
    output=0.001,
    signal=580,
    send=0.065,
    collect=0.069,
    read=1.05,
    throttle=0.89,
    reread=2e-8,
)
A16 = Family("mma.kernel", "a16", A16_LAYOUT, CostModel(A16_TILINGS, RATES), MMAKernels)
FP8 = Family(
    "mma.kernel",
    "fp8",
    FP8_LAYOUT,
    CostModel(FP8_TILINGS, RATES, token_bytes=1),
    FP8Kernels,
    helpers=FP8Kernels.quantizers(),
)


class MMABackend(CudaBackend):
    name = "mma"
    summary = "TileLang mma.sync kernels"
    precisions = ("a16", "fp8")
    needs = "an NVIDIA GPU of compute capability 8.0 or more"

    def runs_on(self, arch: str) -> bool:
        return capability(arch) >= (8, 0)

    def precisions_on(self, arch: str) -> tuple[str, ...]:
        return self.precisions if capability(arch) >= (8, 9) else ("a16",)

    def families(self, activations: str) -> tuple[Family, ...]:
        return (FP8 if activations == "fp8" else A16,)
