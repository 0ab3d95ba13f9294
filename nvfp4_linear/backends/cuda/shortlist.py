"""The two kernels of nvfp4_linear/shortlist.py: find each token's cutoff, and rescore above it.

Selecting exactly the best would take several passes. Instead each of a block's threads finds the
largest of its own logits, and the cutoff is the `SHORTLIST`th largest of those. That is no higher
than the true one, and lets in about a sixth more.
"""

import tilelang.language as T
from tvm.tirx import PrimExpr, PrimFunc

from nvfp4_linear.backends.cuda.compiler import admit_next_kernel, await_inputs, is_given
from nvfp4_linear.backends.cuda.intrinsics import VECTOR, lanes_sum, load_vector, once
from nvfp4_linear.backends.cuda.tiling import WARP
from nvfp4_linear.shortlist import SHORTLIST

_RANK_BITS = 19  # of a float32, which tell all 16-bit floats apart
_BATCH = 4  # vectors whose loads are in flight together


def program(name: str, dtype: str, arch: str) -> PrimFunc:
    return {"cutoff": _cutoff, "rescore": _rescore}[name](dtype, arch)


def _rank(value: PrimExpr) -> PrimExpr:
    """An integer that sorts as the floats do, from 0 on. NaN comes first."""
    size = T.reinterpret(T.abs(value), T.int32) >> 32 - _RANK_BITS
    return T.Select(value == value, T.Select(value < 0, -size, size) + (1 << _RANK_BITS - 1), 0)


def _cutoff(dtype: str, arch: str) -> PrimFunc:
    tokens, rows = T.dynamic("tokens, rows")
    threads = 1024

    @T.prim_func
    def nvfp4_cutoff(
        Logits: T.Tensor((tokens, rows), dtype), Cutoffs: T.Tensor((tokens,), T.int32)
    ) -> None:
        with T.Kernel(tokens, threads=threads) as token:
            thread, largest = T.get_thread_binding(), T.alloc_var(T.float32)
            largest = -T.infinity(T.float32)
            await_inputs(arch)
            admit_next_kernel(arch)
            for batch in T.serial(T.ceildiv(rows, _BATCH * threads * VECTOR)):
                for i in T.unroll(_BATCH):
                    row = ((batch * _BATCH + i) * threads + thread) * VECTOR
                    logits = load_vector(Logits, token, row)
                    for j in T.unroll(VECTOR):
                        largest = T.Select(row < rows, T.max(largest, logits[j]), largest)
            rank, cutoff = once(_rank(largest)), once(0)
            for bit in T.unroll(_RANK_BITS):
                trial = cutoff | 1 << _RANK_BITS - 1 - bit
                if T.call_extern("int32", "__syncthreads_count", rank >= trial) >= SHORTLIST:
                    cutoff = trial
            if thread == 0:
                Cutoffs[token] = cutoff

    return nvfp4_cutoff


def _rescore(dtype: str, arch: str) -> PrimFunc:
    tokens, rows, columns, biases = T.dynamic("tokens, rows, columns, biases")
    threads = 256

    @T.prim_func
    def nvfp4_rescore(
        Logits: T.Tensor((tokens, rows), dtype),
        Cutoffs: T.Tensor((tokens,), T.int32),
        X: T.Tensor((tokens, columns), dtype),
        W: T.Tensor((rows, columns), dtype),
        Bias: T.Tensor((biases,), dtype),
    ) -> None:
        blocks = T.ceildiv(rows, threads * VECTOR)
        with T.Kernel(tokens, blocks, threads=threads) as (token, block):
            thread, total = T.get_thread_binding(), T.alloc_var(T.float32)
            found, count = (
                T.alloc_shared((threads * VECTOR,), T.int32),
                T.alloc_shared((1,), T.int32),
            )
            if thread == 0:
                count[0] = 0
            T.sync_threads()
            await_inputs(arch)
            admit_next_kernel(arch)

            first = (thread * blocks + block) * VECTOR  # common tokens have neighbouring numbers
            logits = load_vector(Logits, token, first)
            for j in T.unroll(VECTOR):
                if first < rows and _rank(logits[j]) > Cutoffs[token]:
                    found[T.atomic_add(count[0], 1, return_prev=True)] = first + j
            T.sync_threads()

            for index in T.serial(thread // WARP, count[0], threads // WARP):  # a warp takes a row
                row, total = once(found[index]), 0.0
                for batch in T.serial(T.ceildiv(columns, 2 * _BATCH * WARP * VECTOR)):
                    for i in T.unroll(2 * _BATCH):
                        column = ((batch * 2 * _BATCH + i) * WARP + thread % WARP) * VECTOR
                        w, x = load_vector(W, row, column), load_vector(X, token, column)
                        for j in T.unroll(VECTOR):
                            total += w[j] * x[j]
                bias = T.if_then_else(is_given(Bias), T.cast(Bias[row], T.float32), 0.0)
                logit = lanes_sum(total, WARP) + bias
                if thread % WARP == 0:
                    Logits[token, row] = logit

    return nvfp4_rescore
