"""The backend for H100 and H200: weights decoded in registers and fed to WGMMA."""

from nvfp4_linear.backends.cuda.backend import CudaBackend
from nvfp4_linear.backends.cuda.cost import Chip, CostModel
from nvfp4_linear.backends.cuda.family import Family
from nvfp4_linear.backends.cuda.schedule import Problem
from nvfp4_linear.backends.hopper.fp8 import FP8, conversion_nanoseconds
from nvfp4_linear.backends.hopper.layout import ATOMS
from nvfp4_linear.backends.hopper.tiling import TILINGS

A16 = Family("hopper.kernel", "a16", ATOMS, CostModel(TILINGS))


class HopperBackend(CudaBackend):
    name = "hopper"
    summary = "TileLang WGMMA kernels"
    precisions = ("a16", "fp8")
    needs = "an NVIDIA GPU of compute capability 9.0"
    layout = ATOMS

    def runs_on(self, arch: str) -> bool:
        return arch == "sm_90a"

    def families(self, activations: str) -> tuple[Family, ...]:
        return (FP8, A16) if activations == "fp8" else (A16,)

    def choose_family(
        self, problem: Problem, chip: Chip, batch_invariant: bool, activations: str
    ) -> Family:
        if activations != "fp8":
            return A16
        if batch_invariant:
            return FP8
        fp8, a16 = (family.costs.least_nanoseconds(problem, chip) for family in (FP8, A16))
        return FP8 if fp8 + conversion_nanoseconds(problem) < a16 else A16
