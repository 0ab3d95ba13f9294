"""Turn a TileLang program into a kernel for one NVIDIA architecture. Needs no GPU."""

from pathlib import Path

import tilelang
import tilelang.language as T
from tvm.tirx import Buffer, PrimExpr, PrimFunc

from nvfp4_linear.backends.chips import capability

E4M3_HEADER = Path(__file__).with_name("e4m3.cuh")

# The roles, the barriers and the bounds are all explicit in our kernels.
_PASSES_OFF = (
    tilelang.PassConfigKey.TL_DISABLE_WARP_SPECIALIZED,
    tilelang.PassConfigKey.TL_DISABLE_THREAD_STORAGE_SYNC,
    tilelang.PassConfigKey.TL_DISABLE_SAFE_MEMORY_ACCESS,
    tilelang.PassConfigKey.TL_DISABLE_SHARED_MEMORY_REUSE,
    tilelang.PassConfigKey.TL_DISABLE_LOOP_UNSWITCHING,
)


def compile_for(arch: str, function: PrimFunc) -> tilelang.JITKernel:
    return tilelang.JITKernel(
        function,
        target={"kind": "cuda", "arch": arch},
        execution_backend="tvm_ffi",
        pass_configs=dict.fromkeys(_PASSES_OFF, True),
    )


def prelude(*headers: Path) -> str:
    """The C that a kernel calls: the common header, then its own."""
    return "".join(path.read_text() for path in (Path(__file__).with_name("common.cuh"), *headers))


def call(function: str, *arguments: PrimExpr) -> PrimExpr:
    """A call, for its effect, of a function in the prelude."""
    return T.call_extern("handle", f"nvfp4::{function}", *arguments)


def is_given(buffer: Buffer) -> PrimExpr:
    """Whether an optional argument is there. It needs two rows, as TileLang folds `> 0` to true."""
    return buffer.shape[0] > 1


@T.macro
def await_inputs(arch: str) -> None:
    """From Hopper on, a kernel starts while the one before still runs. Wait for that one's end."""
    if capability(arch) >= (9, 0):
        T.pdl_sync()


@T.macro
def admit_next_kernel(arch: str) -> None:
    """Let the next kernel set up on SMs as they come free."""
    if capability(arch) >= (9, 0):
        T.pdl_trigger()
