"""Sort routes by expert, in one block: count each expert's, add up the tiles, and hand out rows.

Atomics decide the order of an expert's rows. No result depends on it.
"""

import tilelang.language as T
from tvm.tirx import Buffer, PrimExpr, PrimFunc

from nvfp4_linear.backends.cuda.compiler import admit_next_kernel, await_inputs
from nvfp4_linear.backends.cuda.experts import MAX_EXPERTS
from nvfp4_linear.backends.cuda.intrinsics import block_running_sum, once

THREADS = MAX_EXPERTS
_BATCH = 8  # routes that a thread loads before it looks at any


def program(dtype: str, arch: str) -> PrimFunc:
    routes, groups = T.dynamic("routes, groups")

    @T.prim_func
    def nvfp4_route(
        Ids: T.Tensor((routes,), T.int32),
        Rows: T.Tensor((routes,), T.int32),
        Groups: T.Tensor((groups,), T.int32),
        experts: T.int32,
        tile_tokens: T.int32,
    ) -> None:
        with T.Kernel(1, threads=THREADS):
            thread, batches = T.get_thread_binding(), T.ceildiv(routes, _BATCH * THREADS)
            counters, ids = T.alloc_shared((THREADS,), T.int32), T.alloc_local((_BATCH,), T.int32)
            counters[thread] = 0
            T.sync_threads()
            await_inputs(arch)
            admit_next_kernel(arch)
            for batch in T.serial(batches):
                load_ids(Ids, batch, experts, ids)
                for i in T.unroll(_BATCH):
                    if ids[i] >= 0:
                        T.atomic_add(counters[ids[i]], 1)
            T.sync_threads()

            tiles = once(T.truncdiv(counters[thread] + tile_tokens - 1, tile_tokens))
            end = block_running_sum(tiles, THREADS)
            counters[thread] = (end - tiles) * tile_tokens  # from here on, its next free row
            for tile in T.serial(end - tiles, end):
                Groups[1 + tile] = thread
            if thread == THREADS - 1:
                Groups[0] = end
            T.sync_threads()

            for batch in T.serial(batches):
                load_ids(Ids, batch, experts, ids)
                for i in T.unroll(_BATCH):
                    if ids[i] >= 0:
                        Rows[_route(batch, i)] = _take_next(counters, ids[i])
                    elif _route(batch, i) < routes:
                        Rows[_route(batch, i)] = -1

    return nvfp4_route


def _take_next(counters: Buffer, expert: PrimExpr) -> PrimExpr:
    """`T.atomic_add` would give the old value by a slower atomic, of a generic address."""
    return T.call_extern("int32", "atomicAdd", T.access_ptr(counters[expert], "rw"), 1)


def _route(batch: PrimExpr, i: PrimExpr) -> PrimExpr:
    return (batch * _BATCH + i) * THREADS + T.get_thread_binding()


@T.macro
def load_ids(Ids: Buffer, batch: PrimExpr, experts: PrimExpr, ids: Buffer) -> None:
    """Below 0 where there is no route, or its expert is not here."""
    for i in T.unroll(_BATCH):
        ids[i] = T.if_then_else(_route(batch, i) < Ids.shape[0], Ids[_route(batch, i)], -1)
    for i in T.unroll(_BATCH):
        ids[i] = T.Select(ids[i] < experts, ids[i], -1)
