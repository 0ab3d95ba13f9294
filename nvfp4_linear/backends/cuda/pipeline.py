"""The pipeline: a ring of stages in shared memory, which producers fill and consumers empty.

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
class Pipeline:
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
class PipelineState:
    """A thread's stage, and the phase that it waits for there."""

    registers: Buffer

    @property
    def stage(self) -> PrimExpr:
        return self.registers[0]

    @property
    def phase(self) -> PrimExpr:
        return self.registers[1]


@T.macro
def alloc_pipeline(
    tiling: Tiling, stages: int, producers: int, Stalled: Buffer, releasing_lanes: int = 1
) -> Pipeline:
    """A stage is full once `producers` threads and their copies have arrived.

    The block must be synchronised before it uses the pipeline.
    """
    barriers = T.alloc_shared((2 * stages,), T.uint64, scope="shared")
    address = T.alloc_var(T.int32)
    address = T.call_extern("int32", "nvfp4::warp_address", T.access_ptr(barriers, "r"))
    pipeline = Pipeline(stages, barriers, address, Stalled)
    if T.get_thread_binding() == 0:  # lanes would take turns, each with a fence of its own
        call(f"init_barriers<{stages}>", pipeline.full(0), producers)
        call(
            f"init_barriers<{stages}>",
            pipeline.empty(0),
            tiling.consumers // WARP * releasing_lanes,
        )
    return pipeline


@T.macro
def start_state(is_producer: bool) -> PipelineState:
    registers = T.alloc_local((2,), T.int32)
    registers[0] = 0
    registers[1] = int(is_producer)  # a new barrier counts as having ended phase 1
    return PipelineState(registers)


@T.macro
def advance(pipeline: Pipeline, state: PipelineState) -> None:
    state.registers[0] += 1
    if state.stage == pipeline.stages:
        state.registers[0] = 0
        state.registers[1] ^= 1


def await_phase(pipeline: Pipeline, barrier: PrimExpr, phase: PrimExpr) -> PrimExpr:
    return call("await_phase", barrier, phase, *watchdog(pipeline))


def consumer_wait(pipeline: Pipeline, state: PipelineState) -> PrimExpr:
    return await_phase(pipeline, pipeline.full(state.stage), state.phase)


def producer_acquire(pipeline: Pipeline, state: PipelineState) -> PrimExpr:
    return await_phase(pipeline, pipeline.empty(state.stage), state.phase)


def consumer_try_wait(pipeline: Pipeline, state: PipelineState) -> PrimExpr:
    """Whether there is no need to wait. The answer takes about 100 clocks, so ask early."""
    return T.call_extern("bool", "nvfp4::has_ended", pipeline.full(state.stage), state.phase)


def expect_bytes(pipeline: Pipeline, stage: PrimExpr, size: PrimExpr) -> PrimExpr:
    """A TMA producer's arrival."""
    return call("expect_bytes", pipeline.full(stage), size)


@T.macro
def consumer_release(pipeline: Pipeline, stage: PrimExpr, lane: PrimExpr) -> None:
    """This warp is done with `stage`. If TMA refills it, the warp's loads must have ended."""
    if lane == 0:
        call("arrive", pipeline.empty(stage))


def watchdog(pipeline: Pipeline) -> tuple[PrimExpr, PrimExpr]:
    return T.access_ptr(pipeline.Stalled[0], "rw"), is_given(pipeline.Stalled)
