"""The Hopper kernel: Y = X W^T x scales + bias, for any M, N and K, in 16 bits or in FP8.

It computes Y^T = W X^T. The weights are WGMMA's register operand, so they are decoded in place and
never written back; the tokens are its flexible N, so a batch of 8 wastes nothing. Blocks are
persistent, and their warps have three roles. For each work tile that the scheduler gives them:

    one producer warp      TMA of X and W into the pipeline's stages
    three loader warps     the epilogue's scales and biases into shared memory       epilogue.py
      in wide FP8 tiles    two of them round a large batch's last tokens instead     rounding.py
    consumer warpgroups    main loop: read, decode, WGMMA                            mainloop.py
                           split-K reduction, then scale and store                   epilogue.py
"""

from functools import partial
from pathlib import Path

import tilelang.language as T
from tvm.tirx import Buffer, PrimExpr, PrimFunc

from nvfp4_linear.backends.cuda import tma
from nvfp4_linear.backends.cuda.compiler import E4M3_HEADER, call, is_given, prelude
from nvfp4_linear.backends.cuda.intrinsics import once, thread_anew
from nvfp4_linear.backends.cuda.norm import Norm
from nvfp4_linear.backends.cuda.pipeline import (
    Pipeline,
    advance,
    expect_bytes,
    producer_acquire,
    start_state,
)
from nvfp4_linear.backends.cuda.schedule import Problem, Schedule
from nvfp4_linear.backends.cuda.scheduler import (
    ExpertMap,
    TileScheduler,
    get_work,
    make_scheduler,
)
from nvfp4_linear.backends.cuda.split_k import reduce_and_store
from nvfp4_linear.backends.cuda.tiling import WARP, WARPGROUP
from nvfp4_linear.backends.hopper import epilogue
from nvfp4_linear.backends.hopper.decode import decoder_for
from nvfp4_linear.backends.hopper.layout import ATOM, ATOM_BYTES, ATOM_WORDS
from nvfp4_linear.backends.hopper.mainloop import (
    Stages,
    alloc_stages,
    first_word,
    mainloop,
    promoting_mainloop,
    start_reader,
)
from nvfp4_linear.backends.hopper.rounding import LateTokens, await_rounding, round_late
from nvfp4_linear.backends.hopper.tiling import (
    PANEL_BYTES,
    FP8Tiling,
    HopperCoord,
    HopperTiling,
)

PRELUDE = prelude(E4M3_HEADER, Path(__file__).with_suffix(".cuh"))
_ATOM_CLOCKS = 130  # a little less than an H100's memory takes to bring each SM an atom
_RUNS = 3  # a TMA box is at most 256 elements wide, so an atom is moved as three runs


def program(tiling: HopperTiling, dtype: str, arch: str) -> PrimFunc:
    x_dtype = "uint8" if isinstance(tiling, FP8Tiling) else dtype
    x_tokens, columns, tokens, y_rows = T.dynamic("x_tokens, columns, tokens, y_rows")
    down, across, exponents, parts = T.dynamic("down, across, exponents, parts")
    scales, biases, groups, slots, watched = T.dynamic("scales, biases, groups, slots, watched")
    scaled, terms, added, width, strips = T.dynamic("scaled, terms, added, width, strips")
    unrounded, unpadded, counters = T.dynamic("unrounded, unpadded, counters")

    @T.prim_func
    def nvfp4_linear(
        X: T.Tensor((x_tokens, columns), x_dtype),
        W: T.Tensor((down, across, ATOM_WORDS), T.int32),
        Exponents: T.Tensor((exponents, parts), T.uint8),
        Scale: T.Tensor((scales,), T.float32),
        Bias: T.Tensor((biases,), dtype),
        Y: T.Tensor((tokens, y_rows), dtype),
        Partials: T.Tensor((slots, *tiling.partials_shape), T.float32),
        Stalled: T.Tensor((watched,), T.int32),
        tile_tokens: T.int32,
        workers: T.int32,
        split_tiles: T.int32,
        span: T.int32,
        share: T.int32,
        Groups: T.Tensor((groups,), T.int32),
        top: T.int32,
        groups_are_ready: T.int32,
        LateX: T.Tensor((unrounded, unpadded), dtype),
        Progress: T.Tensor((counters,), T.int32),
        TokenScale: T.Tensor((scaled, terms), T.float32),
        Squares: T.Tensor((added, strips), T.float32),
        steps: T.int32,
        gate_limit: T.float32,
        up_limit: T.float32,
        linear: T.float32,
        cubic: T.float32,
        offset: T.float32,
        Residual: T.Tensor((added, width), dtype),
        NormWeight: T.Tensor((width,), dtype),
        NewResidual: T.Tensor((added, width), dtype),
        eps: T.float32,
    ) -> None:
        with T.Kernel(workers, threads=tiling.threads, prelude=PRELUDE) as block:
            gate = epilogue.Gate(gate_limit, up_limit, linear, cubic, offset)
            norm = Norm(Residual, NormWeight, NewResidual, eps)
            inputs = epilogue.Inputs(Exponents, Scale, Bias, TokenScale, decoder_for(x_dtype).gain)
            out = epilogue.make_epilogue(tiling, steps, inputs, gate, norm, Y, Squares, Stalled)
            stages = alloc_stages(tiling, x_dtype, Stalled)
            problem = Problem(tokens, out.rows, columns)
            schedule = Schedule(workers, split_tiles, span, share)
            experts, late = ExpertMap(Groups, top, groups_are_ready), LateTokens(LateX, Progress)
            scheduler = make_scheduler(tiling, arch, problem, schedule, block, tile_tokens, experts)
            thread = T.get_thread_binding()
            warp = once(T.shfl_sync(thread // WARP, 0))
            T.sync_threads()

            if warp >= tiling.consumers // WARP:
                if tiling.lends_registers:
                    T.dec_max_nreg(tiling.producer_registers)
                if warp == tiling.consumers // WARP:
                    produce(tiling, stages, scheduler, late, X, W)
                else:
                    T.pdl_sync()
                    T.pdl_trigger()  # the next kernel may now set up on SMs as they come free
                    if not tiling.rounds_tokens or warp == tiling.consumers // WARP + 1:
                        loader = thread - tiling.consumers - WARP
                        epilogue.load_terms(tiling, out, scheduler, late, loader)
                    elif is_given(Progress):
                        round_late(late, scheduler, X, TokenScale)
            else:
                if tiling.lends_registers:
                    T.inc_max_nreg(tiling.consumer_registers)
                coord = HopperCoord.of(tiling, warp, thread)
                is_first = warp % (WARPGROUP // WARP) == 0 and coord.k_group == 0
                if is_first and scheduler.work_count > 0:
                    prefetch_first_tile(tiling, stages.pipeline, scheduler, coord, W)
                consume(tiling, stages, scheduler, warp, coord, out, Partials)

    return nvfp4_linear


@T.macro
def produce(
    tiling: HopperTiling,
    stages: Stages,
    scheduler: TileScheduler,
    late: LateTokens,
    X: Buffer,
    W: Buffer,
) -> None:
    state = start_state(is_producer=True)
    for index in T.serial(scheduler.work_count):
        work = get_work(tiling, scheduler, index)
        strip, token = once(scheduler.first_strip(work, ATOM)), once(scheduler.x_token(work))
        if index == 0:
            T.pdl_sync()
        await_rounding(tiling, late, stages.pipeline, scheduler, work)
        for k_tile in T.unroll(work.k_begin, work.k_end, unroll_factor=1):
            producer_acquire(stages.pipeline, state)
            if T.shuffle_elect(WARP):
                load_stage(tiling, stages, state.stage, scheduler, X, W, token, strip, k_tile)
            advance(stages.pipeline, state)


@T.macro
def load_stage(
    tiling: HopperTiling,
    stages: Stages,
    stage: PrimExpr,
    scheduler: TileScheduler,
    X: Buffer,
    W: Buffer,
    token: PrimExpr,
    strip: PrimExpr,
    k_tile: PrimExpr,
) -> None:
    """Atoms beyond W, and columns beyond X, arrive as zeros."""
    pipeline, run, width = stages.pipeline, ATOM_WORDS // _RUNS, stages.x.shape[2]
    w_box = tiling.row_groups, tiling.stage_atoms * _RUNS, run
    w_map = tma.tensor_map(W, w_box, shape=(W.shape[0], W.shape[1] * _RUNS, run))
    x_map = tma.tensor_map(X, (scheduler.tile_tokens, width), swizzle=PANEL_BYTES)
    corner, first = (strip, k_tile * w_box[1], 0), first_word(tiling, stage, 0, 0)

    expect_bytes(pipeline, stage, tiling.stage_bytes(scheduler.tile_tokens))
    if scheduler.reads_weights_once:
        tma.load(w_map, corner, stages.atoms[first], pipeline, stage, evict_first=True)
    else:
        tma.load(w_map, corner, stages.atoms[first], pipeline, stage)
    for i in T.unroll(tiling.stage_panels):
        panel, column = stage * tiling.stage_panels + i, k_tile * tiling.block_k + i * width
        tma.load(x_map, (token, column), stages.x[panel, 0, 0], pipeline, stage)


@T.macro
def prefetch_first_tile(
    tiling: HopperTiling,
    pipeline: Pipeline,
    scheduler: TileScheduler,
    coord: HopperCoord,
    W: Buffer,
) -> None:
    """Keep memory busy until the first stage lands, which waits for the kernel before.

    Only into L2, which stays right even if that kernel is writing these weights. The requests go
    at memory's own pace, since that kernel's would queue behind a burst.
    """
    work = get_work(tiling, scheduler, 0)
    strip = scheduler.first_strip(work, ATOM) + coord.row_group
    first = work.k_begin * tiling.stage_atoms
    end = T.min(work.k_end * tiling.stage_atoms, W.shape[1])
    count = T.min(end - first, tiling.early_atoms // tiling.row_groups)
    if strip < W.shape[0]:
        paced = f"prefetch_paced<{ATOM_BYTES}, {_ATOM_CLOCKS * tiling.row_groups}>"
        call(paced, T.access_ptr(W[strip, first, 0], "r"), count, pipeline.full(0))


@T.macro
def consume(
    tiling: HopperTiling,
    stages: Stages,
    scheduler: TileScheduler,
    warp: PrimExpr,
    coord: HopperCoord,
    out: epilogue.Epilogue,
    Partials: Buffer,
) -> None:
    acc = T.alloc_local((tiling.acc_size,), T.float32)
    reader = start_reader(tiling, stages, coord)
    T.pdl_sync()
    for index in T.serial(scheduler.work_count):
        work = get_work(tiling, scheduler, index)
        for i in T.unroll(tiling.acc_size):  # so the epilogue before can have their registers
            acc[i] = 0
        if isinstance(tiling, FP8Tiling):
            promoting_mainloop(tiling, reader, work, coord, acc)
        else:
            mainloop(tiling, reader, work.k_end - work.k_begin, acc)
        stage, placed = epilogue.await_terms(out, index, work)
        anew = HopperCoord.of(tiling, warp, thread_anew()) if tiling.is_cramped else coord
        store = partial(epilogue.store_tile, tiling, out, stage, scheduler, placed, anew, acc)
        reduce_and_store(tiling, stages.pipeline, scheduler, placed, anew, acc, Partials, store)
        T.sync_warp()
        call("arrive", out.pipeline.empty(stage))  # racecheck cannot follow one lane's for all
    epilogue.await_store(coord.thread)
