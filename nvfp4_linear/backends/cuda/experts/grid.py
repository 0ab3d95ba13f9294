"""The grid of a kernel whose threads each take 16 bytes of one row."""

import tilelang.language as T
from tvm.tirx import Buffer, PrimExpr

from nvfp4_linear.backends.cuda.compiler import admit_next_kernel, await_inputs
from nvfp4_linear.backends.cuda.intrinsics import VECTOR

THREADS = 128
BATCH = 8  # routes whose loads are in flight together


def vector_grid(rows: PrimExpr, columns: PrimExpr) -> T.KernelLaunchFrame:
    return T.Kernel(rows, T.ceildiv(columns, THREADS * VECTOR), threads=THREADS)


@T.macro
def start_vector(arch: str, run: PrimExpr) -> PrimExpr:
    """Wait for the inputs, and give this thread's first column."""
    await_inputs(arch)
    admit_next_kernel(arch)  # only now, so that it can read what was written before this kernel
    return (run * THREADS + T.get_thread_binding()) * VECTOR


@T.macro
def load_rows(Rows: Buffer, token: PrimExpr, batch: PrimExpr) -> Buffer:
    """The rows of a batch of a token's routes, and -1 beyond the last."""
    rows = T.alloc_local((BATCH,), T.int32)
    for i in T.unroll(BATCH):
        route = batch * BATCH + i
        rows[i] = T.if_then_else(route < Rows.shape[1], Rows[token, route], -1)
    return rows
