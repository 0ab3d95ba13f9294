"""What can be wrong, and the remedy for each failure that is known."""

import re
from dataclasses import dataclass
from typing import Self

from weight_tools.gpu.isolation import Outcome

UPGRADE_TILELANG = (
    "TileLang is too old. Install the release that vLLM pins, or run `pip install -U tilelang`."
)
REINSTALL_TILELANG = "Run `pip install --force-reinstall tilelang`, at the release that vLLM pins."
_REPORT = "Please report it with the output of `weight_tools doctor --json`."

# The first whose sign is in a failure or its log applies.
_REMEDIES = {
    r"Unsupported target for gemm|No module named 'tvm\.tirx'": UPGRADE_TILELANG,
    r"is already registered for type index": (
        "TileLang and apache-tvm-ffi do not match. Install the releases that vLLM pins."
    ),
    r"Unsupported gpu architecture": (
        "nvcc is older than this GPU. Point CUDA_HOME at a newer CUDA toolkit."
    ),
    r"Failed to automatically detect CUDA|No such file or directory: '[^']*nvcc'": (
        "nvcc is missing. Run `pip install 'tilelang[nvcc]'`, or point CUDA_HOME at a CUDA toolkit."
    ),
    r"Failed to preprocess host compiler|No such file or directory: '[^']*g\+\+'": (
        "g++ is missing, or nvcc cannot use it. Install it, as with `apt install g++`."
    ),
    r"need clang \d+ or later": "Install one of those, and run this again.",
    r"kernel cache .* cannot be written": "Set that variable, and run this again.",
    r"CUDA_ERROR_(INVALID_IMAGE|NO_BINARY_FOR_GPU)|driver version is insufficient": (
        "The driver may be older than nvcc. Update it, or point CUDA_HOME at an older toolkit."
    ),
    r"(?i)out.of.memory": "Free the GPU's memory, and run this again.",
    r"did not finish in": (
        "Finished kernels are kept, so if it was compiling, run this again or raise --timeout. "
        f"Otherwise it hangs. {_REPORT}"
    ),
}


@dataclass(frozen=True)
class Problem:
    subject: str
    cause: str
    remedy: str
    log: str = ""

    @classmethod
    def of(cls, subject: str, outcome: Outcome, otherwise: str = _REPORT) -> Self:
        evidence = f"{outcome.failure}\n{outcome.log}"
        known = (remedy for sign, remedy in _REMEDIES.items() if re.search(sign, evidence))
        return cls(subject, str(outcome.failure), next(known, otherwise), outcome.log)
