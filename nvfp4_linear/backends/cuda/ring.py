"""The barriers of a ring of stages in shared memory, which producers fill and consumers empty.

Every wait is told of `Stalled`. That is empty in service, and a wait lasts as long as it must.
In a self-check it is given, and a wait that gives up leaves a 1 in it.
"""

from dataclasses import dataclass

import tilelang.language as T
from tvm.tirx import Buffer, PrimExpr

from nvfp4_linear.backends.cuda.compiler import call, is_given
from nvfp4_linear.backends.cuda.tiling import WARP, Tiling

_BARRIER_BYTES = 8


@dataclass(frozen=True)
class Ring:
    """A stage is full when it has landed, and empty when every consumer warp is done with it."""

    stages: int
    barriers: Buffer  # each stage's "full", then each stage's "empty"
    address: PrimExpr  # of the barriers
    Stalled: Buffer

    def full(self, stage: PrimExpr) -> PrimExpr:
        return self.address + stage * _BARRIER_BYTES

    def empty(self, stage: PrimExpr) -> PrimExpr:
        return self.full(self.stages + stage)


@dataclass(frozen=True)
class Cursor:
    """Where in the ring a thread is: its stage, and the phase that it waits for there."""

    state: Buffer

    @property
    def stage(self) -> PrimExpr:
        return self.state[0]

    @property
    def phase(self) -> PrimExpr:
        return self.state[1]


@T.macro
def alloc_ring(tiling: Tiling, producers: int, Stalled: Buffer) -> Ring:
    """A stage is full once `producers` threads and their copies have arrived.

    The block must be synchronised before it uses the ring.
    """
    barriers = T.alloc_shared((2 * tiling.stages,), T.uint64, scope="shared")
    address = T.alloc_var(T.int32)
    address = T.call_extern("int32", "nvfp4::kept_address", T.access_ptr(barriers, "r"))
    ring = Ring(tiling.stages, barriers, address, Stalled)
    thread = T.get_thread_binding()
    if thread < 2 * tiling.stages:
        arrivals = T.Select(thread < tiling.stages, producers, tiling.consumers // WARP)
        call("init_barrier", ring.full(thread), arrivals)
    return ring


@T.macro
def start_cursor(is_producer: bool) -> Cursor:
    state = T.alloc_local((2,), T.int32)
    state[0] = 0
    state[1] = int(is_producer)  # a new barrier counts as having ended phase 1
    return Cursor(state)


@T.macro
def advance(ring: Ring, cursor: Cursor) -> None:
    cursor.state[0] += 1
    if cursor.stage == ring.stages:
        cursor.state[0] = 0
        cursor.state[1] ^= 1


def await_full(ring: Ring, cursor: Cursor) -> PrimExpr:
    return call("await_phase", ring.full(cursor.stage), cursor.phase, *watchdog(ring))


def await_empty(ring: Ring, cursor: Cursor) -> PrimExpr:
    return call("await_phase", ring.empty(cursor.stage), cursor.phase, *watchdog(ring))


def expect_bytes(ring: Ring, stage: PrimExpr, size: PrimExpr) -> PrimExpr:
    """A TMA producer's arrival."""
    return call("expect_bytes", ring.full(stage), size)


@T.macro
def release(ring: Ring, stage: PrimExpr, lane: PrimExpr) -> None:
    """This warp is done with `stage`."""
    if lane == 0:
        call("arrive", ring.empty(stage))


def watchdog(ring: Ring) -> tuple[PrimExpr, PrimExpr]:
    return T.access_ptr(ring.Stalled[0], "rw"), is_given(ring.Stalled)
